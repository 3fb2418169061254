// ranks HOW: an MPI program. Each rank prints its number, its pid and its host, and then spins for HOW.
// With a second argument, rank 0 then aborts the job.
#include <mpi.h>
#include <stdio.h>

#include "spin.h"

OWN_FRAME void spin_in_rank(const char *how) { burn_as_told(how); }

int main(int argc, char **argv) {
    int rank;
    char host[256];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    gethostname(host, sizeof host);
    printf("rank %d %d %s\n", rank, getpid(), host);
    fflush(stdout);
    give_way();
    spin_in_rank(argv[1]);
    if (argc > 2 && rank == 0)
        MPI_Abort(MPI_COMM_WORLD, 3);
    return MPI_Finalize();
}
