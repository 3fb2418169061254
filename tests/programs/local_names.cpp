// Spins in inlined functions that have internal linkage, and so no mangled name in the debug info.
#include "spin.h"

namespace solver {
namespace {
struct Grid {
    __attribute__((always_inline)) void relax() { burn(0.15); }
};
} // namespace
} // namespace solver

int main() {
    auto step = []() __attribute__((always_inline)) { solver::Grid().relax(); };
    step();
}
