// stuck CASE [FILE]: a process that hangs, or only looks as if it did. It prints `ready` first. A
// comment names the line at which each case stays.
#define _GNU_SOURCE
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static const char *name;
static volatile double sink;
static volatile long count;
static volatile int is_over;
static pthread_mutex_t locks[3] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static pthread_barrier_t all_hold_one;

static int is(const char *text) { return strcmp(name, text) == 0; }

APART static void *take_two(void *first) {
    pthread_setname_np(pthread_self(), "worker");
    pthread_mutex_lock(&locks[(long)first]);
    pthread_barrier_wait(&all_hold_one);
    pthread_mutex_lock(&locks[((long)first + 1) % 3]); // cycle
    return NULL;
}

APART static void *read_input(void *unused) {
    char byte;
    pthread_mutex_lock(&locks[0]);
    pthread_barrier_wait(&all_hold_one);
    mkfifo("input", 0600);
    count = read(open("input", O_RDWR), &byte, 1); // holder
    return unused;
}

APART static void *beat(void *unused) {
    for (;;) usleep(20000);
    return unused;
}

APART static void step(void) { sink = sink * 0.5 + 1; }

APART static void count_far(void) {
    for (long turn = 0; turn < 1L << 50; turn++) sink += 1;
}

// Its name makes it a call of MPI.
APART static void MPI_Barrier(void) { for (;;) pause(); }

// Three workers without ranks, of which the second does not come to the barrier.
APART static void spawn(void) {
    for (int worker = 0; worker < 3; worker++) {
        if (fork() != 0) continue;
        if (worker != 1) MPI_Barrier();
        if (is("spawn-nap")) for (;;) count += write(1, "", 0), usleep(50000);
        mkfifo("input", 0600);
        count = open("input", O_RDONLY); // worker
    }
    wait(NULL);
}

static void end_loop(int signal) { is_over = signal; }

APART static void loop(void) {
    if (is("endless")) for (;;) count++; // endless
    if (is("endless-calls")) for (;;) step();
    if (is("endless-maths")) for (;;) sink = sin(sink + 1);
    if (is("alarm")) signal(SIGALRM, end_loop), alarm(1000);
    if (is("flag") || is("alarm")) while (!is_over) count++;
    if (is("counted")) for (long turn = 0; turn < 1L << 50; turn++) sink += 1;
    if (is("counted-global")) while (count < 1L << 50) count++;
    if (is("counted-in-callee")) while (sink < 3) step();
    if (is("counted-real")) {
        double sum = 0;
        while (sum < 1e15) sum += 1.5;
        sink = sum;
    }
    if (is("through-pointer")) {
        volatile long *volatile alias = &count;
        while (count < 1L << 50) ++*alias;
    }
    if (is("once")) do for (long turn = 0; turn < 1L << 50; turn++) sink += 1; while (is_over);
    if (is("once-in-callee")) do count_far(); while (is_over);
    if (is("copy")) for (char *volatile data = calloc(2, 1 << 24);;) memcpy(data, data + (1 << 24), 1 << 24);
    if (is("endless-output")) for (int null = open("/dev/null", O_WRONLY);;) count += write(null, "", 1);
}

int main(int argc, char **argv) {
    pthread_t threads[3];
    name = argv[argc > 1];
    puts("ready"), fflush(stdout);
    pthread_barrier_init(&all_hold_one, NULL, is("cycle") ? 3 : 2);
    if (is("cycle")) {
        for (long index = 0; index < 3; index++) pthread_create(&threads[index], NULL, take_two, (void *)index);
        pthread_create(&threads[1], NULL, beat, NULL);
        pthread_join(threads[0], NULL);
    } else if (is("holder")) {
        pthread_create(&threads[0], NULL, read_input, NULL);
        pthread_barrier_wait(&all_hold_one);
        pthread_mutex_lock(&locks[0]);
    } else if (is("open")) {
        while (access("go", F_OK) != 0) usleep(10000);
        count = open(argv[2], O_RDONLY);
    } else if (is("spawn") || is("spawn-nap")) {
        spawn();
    } else if (is("pause")) {
        pause(); // pause
    } else if (is("vfork")) {
        if (vfork() == 0) sleep(1000), _exit(0);
    } else if (is("slow-child")) {
        count = fgetc(popen("sleep 200", "r"));
    } else if (is("server")) {
        struct epoll_event event;
        // A stop would end this call with EINTR.
        return epoll_wait(epoll_create1(0), &event, 1, -1);
    }
    loop();
    return 0;
}
