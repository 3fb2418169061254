// named HOW [PROGRAM ARGS...]: spins in a static function called NAME, and then execs the program.
// HOW is as for burn_as_told. With -DLIBRARY there is no main.
#include "spin.h"

#ifndef NAME
#define NAME spin_named
#endif

OWN_FRAME static void NAME(const char *how) { burn_as_told(how); }

OWN_FRAME void outer(const char *how) {
    NAME(how);
    NO_TAIL_CALL;
}

void empty(void) {}

#ifndef LIBRARY
int main(int argc, char **argv) {
    give_way();
    outer(argv[1]);
    return argc > 2 ? execv(argv[2], argv + 2) : 0;
}
#endif
