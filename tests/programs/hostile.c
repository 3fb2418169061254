// Runs and waits under names that mean something to a terminal, a spreadsheet, SQL or a flame graph.
#include <pthread.h>
#include <sys/prctl.h>

#include "spin.h"

OWN_FRAME void oddly_named(void) __asm__("\"=it's;a,b 12\"");

void oddly_named(void) { burn(0.15); }

static void *work(void *unused) {
    prctl(PR_SET_NAME, "@\"x'\033[2J\n;");
    oddly_named();
    usleep(200000);
    NO_TAIL_CALL;
    return unused;
}

SPINNER(plain)

int main(void) {
    give_way();
    pthread_t thread;
    pthread_create(&thread, 0, work, 0);
    plain(0.1);
    return pthread_join(thread, 0);
}
