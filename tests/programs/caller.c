// caller HOW: runs named.c as a library. With `plt` for HOW it calls an empty function there.
#include <string.h>

#include "spin.h"

void outer(const char *how);
void empty(void);

OWN_FRAME void call_often(void) {
    for (double end = thread_seconds() + 0.3; thread_seconds() < end;)
        for (int turn = 0; turn < 200000; turn++)
            empty();
}

int main(int argc, char **argv) {
    give_way();
    if (argc > 1 && strcmp(argv[1], "plt") == 0)
        call_often();
    else
        outer(argv[1]);
    return 0;
}
