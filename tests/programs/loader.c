// loader [LIBRARY SECONDS]...: loads each on one CPU, spins in it at once on another, and unloads
// it. Prints where each was loaded.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>

#include "spin.h"

static void move_to(int cpu) {
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    sched_setaffinity(0, sizeof only, &only);
}

int main(int argc, char **argv) {
    for (int at = 1; at + 1 < argc; at += 2) {
        move_to(1);
        void *library = dlopen(argv[at], RTLD_NOW);
        void (*outer)(const char *) = dlsym(library, "outer");
        move_to(0);
        outer(argv[at + 1]);
        printf("%p\n", (void *)outer);
        dlclose(library);
    }
    return 0;
}
