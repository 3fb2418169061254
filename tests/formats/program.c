// Spins for a while, with no C library, so that the fixtures hold nothing that is not ours.
#define OWN_FRAME __attribute__((noinline, noclone))

OWN_FRAME void spin_pinned(void) {
    for (long turn = 0; turn < 400000000; turn++)
        __asm__ volatile("");
}

OWN_FRAME void outer(void) {
    spin_pinned();
    __asm__ volatile("");
}

void _start(void) {
    outer();
    __asm__ volatile("syscall" : : "a"(60), "D"(0));
}
