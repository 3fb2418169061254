#include "spin.h"

namespace solver {
template <typename T> struct Grid {
    OWN_FRAME static void relax(T seconds) { burn(seconds); }
};
} // namespace solver

int main() {
    solver::Grid<double>::relax(0.2);
    return 0;
}
