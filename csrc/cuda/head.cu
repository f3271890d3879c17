// The head's kernels. backends/reference.py defines what they compute.
//
// Compiled with PADDED, the state's width as a power of two, and CONSUMERS, the warpgroups of a
// block that each take 64 draws through the UNet. A program without a UNet has none.
static_assert(PADDED >= 8 && PADDED <= 128 && (PADDED & (PADDED - 1)) == 0);
static_assert(CONSUMERS >= 0 && CONSUMERS <= 2);

#if CONSUMERS == 0
#include <anchor.cuh>
#else
#include <condition.cuh>
#include <solve.cuh>
#endif
