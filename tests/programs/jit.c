// jit CASE: generates a loop, runs it for 0.3 s, and writes its perf map as CASE says.
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "spin.h"

// push rbp; mov rbp, rsp; mov ecx, 500000; again: dec ecx; jnz again; pop rbp; ret
static const unsigned char LOOP[] = "\x55\x48\x89\xe5\xb9\x20\xa1\x07\x00\xff\xc9\x75\xfc\x5d\xc3";

OWN_FRAME void run_generated(void (*code)(void)) {
    for (double end = thread_seconds() + 0.15; thread_seconds() < end;)
        code();
}

static void write_map(const void *code, const char *name, const char *more) {
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "a");
    fprintf(map, "%lx %zx %s\n%s", (unsigned long)code, sizeof LOOP, name, more);
    fclose(map);
}

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "";
    char *pages = mmap(0, 2 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(pages, LOOP, sizeof LOOP);
    mprotect(pages, 4096, PROT_READ | PROT_EXEC);
    if (strcmp(name, "messy") == 0) {
        write_map(pages, "earlier_name", "not a line of a map\n\xff\xfe\n");
        write_map(pages, "generated <b>loop", "1000 10 unfinish");
    } else if (strcmp(name, "plain") == 0) {
        write_map(pages, "generated_loop", "");
    }
    run_generated((void (*)(void))pages);
    // The kernel now reports both pages as one new mapping.
    mprotect(pages + 4096, 4096, PROT_READ | PROT_EXEC);
    run_generated((void (*)(void))pages);
    if (strcmp(name, "late") == 0) {
        // By now the samples are in the tables, without a name.
        sleep(3);
        write_map(pages, "generated_loop", "");
    }
    return 0;
}
