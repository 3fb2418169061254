// A small heat-diffusion solver. Every node does the same work, but on node 2 a debugging check
// has been left on: the kind of difference that fleetprof is for.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SIZE 256
#define STEPS 8000
#define OWN_FRAME __attribute__((noinline, noclone))

typedef double Grid[SIZE][SIZE];

static Grid grids[2];

OWN_FRAME static void heat_edges(Grid grid, int step) {
    for (int i = 0; i < SIZE; i++)
        grid[0][i] = grid[i][0] = 100 + step % 7;
}

OWN_FRAME static void relax(Grid next, Grid grid) {
    for (int y = 1; y < SIZE - 1; y++)
        for (int x = 1; x < SIZE - 1; x++)
            next[y][x] = (grid[y - 1][x] + grid[y + 1][x] + grid[y][x - 1] + grid[y][x + 1]) / 4;
}

OWN_FRAME static double residual(Grid next, Grid grid) {
    double sum = 0;
    for (int y = 1; y < SIZE - 1; y += 2)
        for (int x = 1; x < SIZE - 1; x++)
            sum += (next[y][x] - grid[y][x]) * (next[y][x] - grid[y][x]);
    return sum;
}

OWN_FRAME static void verify_grid(Grid grid) {
    double sum = 0;
    for (int x = 0; x < SIZE; x++)
        for (int y = 0; y < SIZE; y++)
            sum += grid[y][x];
    if (!(sum > 0))
        abort();
}

int main(void) {
    const char *index = getenv("FLEETPROF_NODE_INDEX");
    int debugging = index && strcmp(index, "2") == 0;
    for (int y = 0; y < SIZE; y++)
        for (int x = 0; x < SIZE; x++)
            grids[0][y][x] = grids[1][y][x] = 20;

    double change = 0;
    for (int step = 0; step < STEPS; step++) {
        heat_edges(grids[step % 2], step);
        relax(grids[1 - step % 2], grids[step % 2]);
        change += residual(grids[1 - step % 2], grids[step % 2]);
        if (debugging)
            verify_grid(grids[1 - step % 2]);
    }
    return change > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
