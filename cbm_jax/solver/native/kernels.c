/* The solver's passes over the rows, for CPUs.
 *
 * This file is compiled once for each instruction set (see build.py), and passes.py calls it
 * through ctypes, from one thread for each core. A pass does the blocks, groups or classes `first`,
 * `first + stride`, ..., so that threads share nothing that they write. What is read as `vec` or
 * `words` must be aligned to their size.
 */

#include "curvature.h"
#include "descent.h"
#include "gradients.h"
#include "thinning.h"

int64_t lanes(void) { return LANES; }

/* 2 if this processor can run the AVX-512 build, 1 if the AVX2 build, and 0 otherwise. */
int64_t x86_level(void) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) return 2;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 1;
#endif
    return 0;
}
