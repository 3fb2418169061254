// A service to profile: it answers imaginary requests, with about a tenth of a CPU.
#include <time.h>
#include <unistd.h>

#define OWN_FRAME __attribute__((noinline))

static inline __attribute__((always_inline)) void work_for(int milliseconds) {
    for (clock_t end = clock() + milliseconds * (CLOCKS_PER_SEC / 1000); clock() < end;)
        for (int turn = 0; turn < 200000; turn++)
            __asm__ volatile("");
}

OWN_FRAME void parse_request(void) { work_for(3); }

OWN_FRAME void render_page(void) { work_for(7); }

OWN_FRAME void answer_request(void) {
    parse_request();
    render_page();
    usleep(90 * 1000);
}

int main(void) {
    for (;;)
        answer_request();
}
