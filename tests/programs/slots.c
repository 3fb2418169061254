// slots FROM_NS TO_NS END_NS: makes each stack say when it was really taken.
//
// Between FROM and TO on the true wall clock, it runs `slot_N` during the Nth of 16 repeating
// slots of 100 microseconds. Before and after, until END, it runs `outside`.
#include <stdlib.h>

#include "spin.h"

#define SLOT_NS 100000

INLINE long long wall_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

#define UNTIL(name) \
    OWN_FRAME void name(long long end) { \
        while (wall_ns() < end) {} \
    }
#define EACH_SLOT(DO) \
    DO(slot_0) DO(slot_1) DO(slot_2) DO(slot_3) DO(slot_4) DO(slot_5) DO(slot_6) DO(slot_7) \
    DO(slot_8) DO(slot_9) DO(slot_10) DO(slot_11) DO(slot_12) DO(slot_13) DO(slot_14) DO(slot_15)
#define LISTED(name) name,

UNTIL(outside)
EACH_SLOT(UNTIL)

int main(int argc, char **argv) {
    static void (*const slots[])(long long) = {EACH_SLOT(LISTED)};
    if (argc != 4)
        return 2;
    outside(atoll(argv[1]));
    for (long long now, to = atoll(argv[2]); (now = wall_ns()) < to;) {
        long long slot = now / SLOT_NS, end = (slot + 1) * SLOT_NS;
        slots[slot % 16](end < to ? end : to);
    }
    outside(atoll(argv[3]));
    return 0;
}
