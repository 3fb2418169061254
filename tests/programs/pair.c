// Two named threads that spin on one line, for 0.6 s and 0.2 s, while the first thread waits for both.
#include <pthread.h>
#include <sys/prctl.h>

#include "spin.h"

OWN_FRAME void count_down(void) {
    for (int turn = 500000; turn > 0; turn--) __asm__ volatile(""); // the hot line
}

static void *work(void *name) {
    prctl(PR_SET_NAME, name);
    for (double end = *(char *)name == 'h' ? 0.6 : 0.2; thread_seconds() < end;)
        count_down();
    return 0;
}

int main(void) {
    pthread_t heavy, light;
    pthread_create(&heavy, 0, work, "heavy");
    pthread_create(&light, 0, work, "light");
    return pthread_join(heavy, 0) | pthread_join(light, 0);
}
