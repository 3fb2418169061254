// A library with one exported function that spins, and one that calls an unexported spinner.
#include "spin.h"

OWN_FRAME void spin_in_plugin(const char *path) { burn_until_file(path); }

OWN_FRAME static void spin_hidden(double seconds) { burn(seconds); }

void call_hidden(double seconds) {
    spin_hidden(seconds);
    NO_TAIL_CALL;
}
