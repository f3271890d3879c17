// Matrix products of one warpgroup.
//
// In shared memory a matrix [rows, K] of float16 is stored as [K / 8][rows][8]. Each 8 × 8 core
// matrix is then 128 contiguous bytes, which covers every bank once and so needs no swizzle.
//
// In registers, thread t holds rows r and r + 8 with r = 16·(t / 32) + t % 32 / 4. Of the j-th
// eight columns it holds the two from 2·(t % 4): as sums[4j], sums[4j + 1] for row r and
// sums[4j + 2], sums[4j + 3] for row r + 8, or as the float16 pairs a[2j] and a[2j + 1]. So one
// product's sums become the next one's left operand without leaving their thread.
#pragma once

#include <ptx.cuh>

constexpr int WARP = 32;
constexpr int WARPGROUP = 128;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr int TILE_ROWS = 64;  // wgmma's M
constexpr int STEP = 16;       // wgmma's K

DEVICE u32 lane() { return threadIdx.x % WARP; }

template <class Term>
DEVICE float warp_mean(u32 count, Term term) {
  float total = 0;
#pragma unroll 8
  for (u32 i = lane(); i < count; i += WARP) total += term(i);
#pragma unroll
  for (int other = 1; other < WARP; other *= 2) total += __shfl_xor_sync(ALL_LANES, total, other);
  return total / count;
}

// The first row, and the first of each eight columns, that this thread holds.
DEVICE u32 held_row() { return threadIdx.x % WARPGROUP / WARP * 16 + lane() / 4; }
DEVICE u32 held_column() { return threadIdx.x % 4 * 2; }

// A matrix in shared memory, as wgmma wants it described. Addresses are in units of 16 bytes.
template <int ROWS>
struct Matrix {
  u32 start;

  // A block's addresses carry its rank in the cluster above the 18 bits that a descriptor has.
  DEVICE Matrix(const void* data) : start((ptx::shared_address(data) & 0x3ffff) / 16) {
    // Descriptors are cheaper to compute again than to keep in registers for their next use.
    ptx::pin(start);
  }

  // Of columns 16·step to 16·step + 15. From bit 16 it has the distance between core matrices along
  // K, and from bit 32 the one along the rows.
  DEVICE u64 descriptor(int step) const {
    return u64(128 / 16) << 32 | (start + 2 * ROWS * step + (ROWS << 16));
  }
};

template <class T, int N>
DEVICE void pin(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) ptx::pin(registers[i]);
}

template <int SUMS>
DEVICE void clear(float (&sums)[SUMS]) {
#pragma unroll
  for (int i = 0; i < SUMS; ++i) sums[i] = 0;
  pin(sums);
}

// Starts sums = a·bᵀ as one group, or adds it to them. Neither may be touched before `finish`.
template <int SUMS, int PAIRS>
DEVICE void start_product(float (&sums)[SUMS], u32 (&a)[PAIRS], Matrix<2 * SUMS> b,
                          bool add = false) {
  pin(a);
  ptx::mma_fence();
#pragma unroll
  for (int step = 0; step < PAIRS / 4; ++step)
    ptx::mma(sums, a + 4 * step, b.descriptor(step), add || step > 0);
  ptx::mma_commit();
}

// The same with a [64, K] in shared memory.
template <int K, int SUMS>
DEVICE void start_shared_product(float (&sums)[SUMS], Matrix<TILE_ROWS> a, Matrix<2 * SUMS> b) {
  ptx::mma_fence();
#pragma unroll
  for (int step = 0; step < K / STEP; ++step)
    ptx::mma(sums, a.descriptor(step), b.descriptor(step), step > 0);
  ptx::mma_commit();
}

// Waits for all products but the last PENDING. The one into `sums` must be among them.
template <int PENDING = 0, int SUMS>
DEVICE void finish(float (&sums)[SUMS]) {
  ptx::mma_wait<PENDING>();
  pin(sums);
}
