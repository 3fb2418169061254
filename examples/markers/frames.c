// Draws 200 frames, of which every twentieth is slow. Only the drawing is profiled, and not the loading.
#include <ittnotify.h>
#include <time.h>

static inline __attribute__((always_inline)) void work_for(long ms) {
    struct timespec start, now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    do {
        for (volatile int turn = 0; turn < 50000; turn++) {}
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    } while ((now.tv_sec - start.tv_sec) * 1000000000 + (now.tv_nsec - start.tv_nsec) < ms * 1000000);
}

__attribute__((noinline)) static void load_level(void) { work_for(300); }
__attribute__((noinline)) static void move_bodies(void) { work_for(1); }
__attribute__((noinline)) static void shade(void) { work_for(3); }
__attribute__((noinline)) static void reload_textures(void) { work_for(40); }

int main(void) {
    __itt_domain *game = __itt_domain_create("game");
    __itt_string_handle *physics = __itt_string_handle_create("physics");
    __itt_thread_set_name("renderer");
    load_level();

    __itt_resume();
    for (int frame = 1; frame <= 200; frame++) {
        __itt_frame_begin_v3(game, NULL);
        __itt_task_begin(game, __itt_null, __itt_null, physics);
        move_bodies();
        __itt_task_end(game);
        if (frame % 20 == 0)
            reload_textures();
        shade();
        __itt_frame_end_v3(game, NULL);
    }
    __itt_pause();
}
