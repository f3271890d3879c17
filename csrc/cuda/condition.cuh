// The work that is done once for each image: its gates and its log prior.
#pragma once

#include <job.cuh>
#include <softmax.cuh>
#include <tiles.cuh>

namespace conditioning {

// Gates are on wgmma's M side, so that even one image's weights are read by nine multiprocessors.
constexpr int THREADS = 2 * WARPGROUP;
constexpr int WARPS = THREADS / WARP;
constexpr int GATE_BLOCKS = GATES / (2 * TILE_ROWS);
// Images of a block. With fewer, a large batch would spend its time reading the weights again.
constexpr int IMAGES = 32;
// Features at a time: a lane normalises eight, which is one row of a core matrix.
constexpr int SLAB = 8 * WARP;
constexpr float NORM_EPS = 1e-5f;

using Slab = uint4[SLAB / 8][IMAGES];

struct Moments {
  float mean, inverse_deviation;
};

DEVICE Moments moments(const float* x, u32 width) {
  const float mean = warp_mean(width, [&](u32 i) { return x[i]; });
  const float variance = warp_mean(width, [&](u32 i) { return (x[i] - mean) * (x[i] - mean); });
  // A variance that overflowed would otherwise normalise every feature to 0.
  return {mean, rsqrtf(variance + NORM_EPS) + 0 * variance};
}

// Eight features from `begin`, with zeros beyond `width`.
DEVICE uint4 normalise(const float* x, u32 begin, u32 width, Moments m) {
  const auto at = [&](u32 i) { return i < width ? (x[i] - m.mean) * m.inverse_deviation : 0.f; };
  const auto pair = [&](u32 i) { return ptx::pack(at(begin + i), at(begin + i + 1)); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

DEVICE void gates(const Job& job, u32 first_image) {
  Slab& slab = ptx::shared_memory<Slab>();
  const u32 warp = threadIdx.x / WARP, slabs = (job.width + SLAB - 1) / SLAB;
  const u32 tile = 2 * blockIdx.y + threadIdx.x / WARPGROUP;
  const uint4* weights = job.gate_weight + u64(tile) * slabs * (SLAB / STEP) * WARPGROUP;
  weights += threadIdx.x % WARPGROUP;

  const float* features[IMAGES / WARPS];
  Moments norms[IMAGES / WARPS];
#pragma unroll
  for (int i = 0; i < IMAGES / WARPS; ++i) {
    const u32 image = first_image + i * WARPS + warp;
    features[i] = image < job.images ? job.features + u64(image) * job.width : nullptr;
    norms[i] = features[i] ? moments(features[i], job.width) : Moments{};
  }

  float sums[IMAGES / 2];
  clear(sums);
  for (u32 s = 0; s < slabs; ++s) {
    u32 a[SLAB / 4];
#pragma unroll
    for (int step = 0; step < SLAB / STEP; ++step, weights += WARPGROUP)
      ptx::load_global(a + 4 * step, weights);
#pragma unroll
    for (int i = 0; i < IMAGES / WARPS; ++i)
      slab[lane()][i * WARPS + warp] =
          normalise(features[i], s * SLAB + 8 * lane(), features[i] ? job.width : 0, norms[i]);
    ptx::fence_async_proxy();
    ptx::sync_threads(0, THREADS);
    start_product(sums, a, slab, true);
    finish(sums);
    ptx::sync_threads(0, THREADS);
  }

#pragma unroll
  for (int i = 0; i < IMAGES / 2; ++i) {
    const u32 gate = tile * TILE_ROWS + held_row() + i / 2 % 2 * 8;
    const u32 image = first_image + i / 4 * 8 + held_column() + i % 2;
    if (image < job.images)
      job.conditioning[image].gates[gate] = u16(ptx::pack(sums[i] + job.gate_bias[gate], 0));
  }
}

DEVICE void log_priors(const Job& job, u32 first_image) {
  if (threadIdx.x >= 2 * IMAGES) return;
  const u32 image = first_image + threadIdx.x / 2;
  for_log_prior(job, min(image, job.images - 1), [&](u32 c, float log_prior) {
    if (image < job.images) job.conditioning[image].log_prior[c] = log_prior;
  });
}

}  // namespace conditioning

// The grid is [⌈images / IMAGES⌉, GATE_BLOCKS + 1].
extern "C" __global__ void __launch_bounds__(conditioning::THREADS) condition(const Job job) {
  const u32 first_image = blockIdx.x * conditioning::IMAGES;
  if (blockIdx.y < conditioning::GATE_BLOCKS)
    conditioning::gates(job, first_image);
  else
    conditioning::log_priors(job, first_image);
}
