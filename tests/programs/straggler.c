// straggler KIND STEPS [FIRST LAST]: an MPI program whose ranks work and then agree on a sum, at every
// step. Rank 2 lags as KIND says, in all steps or in some: extra, more, slower, asleep or none.
#include <mpi.h>
#include <string.h>

#include "spin.h"

#define STEP_SECONDS 0.02

SPINNER(relax)
SPINNER(residual)
SPINNER(verify_grid)

OWN_FRAME void read_input(double seconds) {
    usleep(seconds * 1e6);
    NO_TAIL_CALL;
}

int main(int argc, char **argv) {
    int rank, sum, first = argc > 4 ? atoi(argv[3]) : 0, last = atoi(argv[argc > 4 ? 4 : 2]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < atoi(argv[2]); step++) {
        const char *kind = rank == 2 && first <= step && step <= last ? argv[1] : "none";
        double slowness = strcmp(kind, "slower") ? 1 : 1.7;
        relax(0.6 * STEP_SECONDS * slowness);
        residual(0.4 * STEP_SECONDS * slowness * (strcmp(kind, "more") ? 1 : 2.5));
        if (!strcmp(kind, "extra"))
            verify_grid(0.6 * STEP_SECONDS);
        if (!strcmp(kind, "asleep"))
            read_input(5 * STEP_SECONDS);
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
