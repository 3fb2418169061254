// cpu_time PID: the CPU seconds of a process, with those of its threads that have exited.
// /proc has them only in hundredths.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(int argc, char **argv) {
    clockid_t clock;
    struct timespec spent;
    if (argc != 2 || clock_getcpuclockid(atoi(argv[1]), &clock) || clock_gettime(clock, &spent)) {
        fputs("usage: cpu_time PID, of a process that is running\n", stderr);
        return 2;
    }
    printf("%ld.%09ld\n", spent.tv_sec, spent.tv_nsec);
}
