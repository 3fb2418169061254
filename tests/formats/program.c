// program [lag]: ten steps of work, each with a nap of 10 ms and 10 page faults. With an argument it
// also checks each step. It has no C library, so that the fixtures hold no binary that is not ours.
#include <sys/syscall.h>

#define OWN_FRAME __attribute__((noinline, noclone, no_icf))
#define STEPS 10

static volatile char pages[STEPS * 10][4096] __attribute__((aligned(4096)));

static inline __attribute__((always_inline)) void spin(long turns) {
    while (turns--)
        __asm__ volatile("");
}

static inline __attribute__((always_inline)) void call_kernel(long number, const void *argument) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(argument), "S"(0) : "rcx", "r11", "memory");
}

OWN_FRAME void spin_pinned(void) { spin(100000000); }

OWN_FRAME void check_pinned(void) { spin(300000000); }

OWN_FRAME void nap(void) { call_kernel(SYS_nanosleep, (long[]){0, 10000000}); }

OWN_FRAME void outer(int step, int lags) {
    spin_pinned();
    if (lags)
        check_pinned();
    nap();
    for (int page = 0; page < 10; page++)
        pages[step * 10 + page][0] = 1;
}

OWN_FRAME void begin(long arguments) {
    for (int step = 0; step < STEPS; step++)
        outer(step, arguments > 1);
    call_kernel(SYS_exit, 0);
}

__asm__(".globl _start; .type _start, @function; _start: .cfi_startproc; .cfi_undefined rip;"
        "mov (%rsp), %rdi; call begin; .cfi_endproc; .size _start, . - _start");
