// Spends 0.2 s each in a named thread, a forked child that outlives its parent, and an exec.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "spin.h"

SPINNER(spin_thread)
SPINNER(spin_orphan)

static void *in_thread(void *unused) {
    pthread_setname_np(pthread_self(), "worker \xc3");
    spin_thread(0.2);
    return unused;
}

int main(int argc, char **argv) {
    int alive[2];
    if (argc < 2 || pipe(alive) != 0)
        return 1;
    if (fork() == 0) {
        if (fork() == 0)
            spin_orphan(0.2);
        _exit(0);
    }
    close(alive[1]);
    pthread_t thread;
    pthread_create(&thread, 0, in_thread, 0);
    pthread_join(thread, 0);
    char byte;
    if (read(alive[0], &byte, 1) != 0)
        return 1;
    execv(argv[1], argv + 1);
    return 1;
}
