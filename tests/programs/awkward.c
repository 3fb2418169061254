// Spends 0.2 s each under 100 KiB of stack, in the vDSO, in the kernel, and in a stripped library.
#include <dlfcn.h>
#include <fcntl.h>

#include "spin.h"

SPINNER(spin_deep)

OWN_FRAME void hold_big_frame(void) {
    char big[100 * 1024];
    __asm__ volatile("" : : "r"(big) : "memory");
    spin_deep(0.2);
    NO_TAIL_CALL;
}

OWN_FRAME void read_clock(void) {
    struct timespec now;
    for (double end = thread_seconds() + 0.2; thread_seconds() < end;)
        for (int turn = 0; turn < 10000; turn++)
            clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
}

OWN_FRAME void read_random(void) {
    static char bytes[1 << 16];
    int device = open("/dev/urandom", O_RDONLY);
    for (double end = thread_seconds() + 0.2; thread_seconds() < end;)
        if (read(device, bytes, sizeof bytes) < 0)
            return;
}

int main(int argc, char **argv) {
    hold_big_frame();
    read_clock();
    read_random();
    if (argc > 1)
        ((void (*)(double))dlsym(dlopen(argv[1], RTLD_NOW), "call_hidden"))(0.2);
    return 0;
}
