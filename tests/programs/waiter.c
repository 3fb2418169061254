// waiter [PLUGIN]: spins until the file `done` exists. With a plugin, loads it once the file
// `load` exists, says so by making `loaded-NODE`, and spins in there instead.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include "spin.h"

OWN_FRAME void spin_waiting(const char *path) { burn_until_file(path); }

int main(int argc, char **argv) {
    give_way();
    spin_waiting(argc > 1 ? "load" : "done");
    if (argc > 1) {
        void (*spin)(const char *) = dlsym(dlopen(argv[1], RTLD_NOW), "spin_in_plugin");
        char loaded[300];
        snprintf(loaded, sizeof loaded, "loaded-%s", getenv("FLEETPROF_NODE"));
        close(creat(loaded, 0600));
        spin("done");
    }
    return 0;
}
