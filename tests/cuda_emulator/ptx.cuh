// Stands in for csrc/cuda/ptx.cuh and CUDA's built-ins, so that the kernels compile for the host.
#pragma once

#include <math.h>

#include "machine.h"

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define threadIdx (machine::thread_index())
#define blockIdx (machine::block_index())

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};

inline u32 min(u32 a, u32 b) { return a < b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline void __syncwarp() { machine::sync_warp(); }
inline u32 __shfl_sync(u32, u32 value, u32 lane) { return machine::shuffle(value, lane); }
inline float __shfl_xor_sync(u32, float value, u32 flip) {
  return __uint_as_float(machine::shuffle(__builtin_bit_cast(u32, value), threadIdx.x % 32 ^ flip));
}

namespace ptx {

using namespace machine::instructions;

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(machine::shared_base());
}

// The model has no registers, and no compiler to restrain.
template <int>
void grow_registers() {}
template <int>
void shrink_registers() {}
template <class T>
void pin(T&) {}

template <int PENDING>
void mma_wait() {
  machine::mma_wait(PENDING);
}

template <int SUMS>
void mma(float (&d)[SUMS], const u32* a, u64 b, bool add) {
  machine::mma(d, 2 * SUMS, a, 0, b, add);
}

inline void mma(float (&d)[32], u64 a, u64 b, bool add) { machine::mma(d, 64, nullptr, a, b, add); }

}  // namespace ptx
