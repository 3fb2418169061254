// hangs CASE RANK: an MPI job in which that rank hangs, or is only slow. A comment names the line at
// which each case stays. Rank 0 creates `hung` when the case begins, and a slow case lasts until
// `done` exists. The job then prints a result that depends on every message.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static const char *name;
static int rank, size, bad;
static volatile double sink;
static volatile int is_converged;
static pthread_mutex_t locks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static pthread_barrier_t both_hold_one;

static int is(const char *text) { return strcmp(name, text) == 0; }
static int is_done(void) { return access("done", F_OK) == 0; }

static void check(int has_succeeded) {
    if (!has_succeeded) {
        perror("a call failed");
        MPI_Abort(MPI_COMM_WORLD, 3);
    }
}

APART static void compute(long turns) {
    for (long turn = 0; turn < turns; turn++) sink += sqrt((double)turn);
}

APART static void receive_halo(void) {
    int halo;
    MPI_Recv(&halo, 1, MPI_INT, (rank + 1) % size, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE); // receive
    sink += halo;
}

APART static void load_mesh(void) {
    char byte;
    mkfifo("mesh.h5", 0600);
    int mesh = open("mesh.h5", O_RDWR);
    check(read(mesh, &byte, 1) == 1); // read
}

APART static void iterate(void) {
    while (!is_converged) sink = sink * 0.5 + 1; // loop
}

APART static void *flush_log(void *unused) {
    pthread_mutex_lock(&locks[1]);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(&locks[0]);
    sink++;
    return unused;
}

APART static void update_table(void) {
    pthread_t logger;
    pthread_barrier_init(&both_hold_one, NULL, 2);
    pthread_create(&logger, NULL, flush_log, NULL);
    pthread_mutex_lock(&locks[0]);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(&locks[1]); // mutex
    sink++;
}

APART static void decode_batch(void) {
    char byte;
    mkfifo("shard.tar", 0600);
    check(read(open("shard.tar", O_RDWR), &byte, 1) == 1); // loader
}

APART static void next_batch(void) {
    int ends[2];
    char byte;
    check(pipe(ends) == 0);
    if (fork() == 0) decode_batch(), _exit(0);
    check(read(ends[0], &byte, 1) == 1);
}

APART static void checkpoint(void) {
    raise(SIGSTOP); // stop
    sink++;
}

static void add_slowly(void *in, void *out, int *count, MPI_Datatype *type) {
    (void)type;
    while (!is_done()) compute(1000000);
    for (int index = 0; index < *count; index++) ((double *)out)[index] += ((double *)in)[index];
}

// Every rank stays in one call for long, or makes the same call again and again.
APART static void exchange(void) {
    int count = is("transfer") ? 16 << 20 : 1;
    double *values = calloc((size_t)count, sizeof *values);
    MPI_Op operation = MPI_SUM;
    if (is("reduction")) MPI_Op_create(add_slowly, 1, &operation);
    for (long turn = 0; values[0] == 0; turn++) {
        values[0] = (count > 1 || turn % 256 == 0 || operation != MPI_SUM) && (is_done() || operation != MPI_SUM);
        MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, operation, MPI_COMM_WORLD);
    }
}

// Neither call is restarted after a stop.
APART static void wait_for_input(void) {
    struct epoll_event event;
    int poller = epoll_create1(0);
    while (!is_done()) check(is("nap") ? usleep(3000000) == 0 : epoll_wait(poller, &event, 1, 50) == 0);
}

APART static void go_wrong(void) {
    if (is("receive")) receive_halo();
    if (is("read")) load_mesh();
    if (is("loop")) iterate();
    if (is("mutex")) update_table();
    if (is("loader")) next_batch();
    if (is("stop")) checkpoint();
    if (is("nap") || is("poll")) wait_for_input();
    while (is("serial") && !is_done()) compute(400000000);
}

APART static double solve(int step) {
    double sum = rank + step, is_over = 1;
    if (step == 3 && rank == bad) go_wrong();
    if (step == 3 && (is("transfer") || is("messages") || is("reduction"))) exchange();
    if (step == 3 && rank == bad && is("skip")) return 0;
    do {
        compute(is("straggler") && rank == bad ? 40000000 : 2000000);
        if (step == 3 && (is("steady") || is("straggler"))) {
            is_over = is_done();
            MPI_Allreduce(MPI_IN_PLACE, &is_over, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        }
    } while (!is_over);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); // others
    return sum;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    name = argv[1], bad = atoi(argv[2]);
    double total = 0;
    for (int step = 0; step < 4; step++) {
        if (step == 3) MPI_Barrier(MPI_COMM_WORLD);
        if (step == 3 && rank == 0) close(creat("hung", 0600));
        total += solve(step);
    }
    MPI_Barrier(MPI_COMM_WORLD); // skip
    if (rank == 0) printf("total %.0f\n", total);
    return MPI_Finalize();
}
