// forecast STEPS: an MPI model with several stages. For the middle third of its steps, rank 2 also
// refines its mesh, and the others wait for it.
#include <mpi.h>

#include "spin.h"

#define LEAF(name, bursts)                          \
    OWN_FRAME void name(void) {                     \
        for (int turn = 0; turn < (bursts); turn++) \
            burst();                                \
    }
#define STAGE(name, calls)      \
    OWN_FRAME void name(void) { \
        calls;                  \
        NO_TAIL_CALL;           \
    }

LEAF(upwind_flux, 9)
LEAF(limit_slopes, 4)
LEAF(apply_stencil, 12)
LEAF(dot_product, 3)
LEAF(precondition, 6)
LEAF(radiation, 5)
LEAF(condense, 3)
LEAF(split_cells, 44)

STAGE(advect, upwind_flux(); limit_slopes())
STAGE(conjugate_gradient, apply_stencil(); dot_product(); precondition())
STAGE(dynamics, advect(); conjugate_gradient())
STAGE(physics, radiation(); condense())
STAGE(refine_mesh, split_cells())

OWN_FRAME void time_step(int is_stormy) {
    double own = 1, sum;
    dynamics();
    physics();
    if (is_stormy)
        refine_mesh();
    MPI_Allreduce(&own, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank, steps = atoi(argv[1]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < steps; step++)
        time_step(rank == 2 && step * 3 / steps == 1);
    return MPI_Finalize();
}
