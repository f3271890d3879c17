// The whole of a call for a program without a UNet, in float32. Two lanes share a draw.
#pragma once

#include <job.cuh>
#include <softmax.cuh>

// A thread's own columns, each in a bank of its own.
struct OwnColumns {
  float values[PADDED / 2][WARPGROUP];
  DEVICE float& operator[](u32 column) { return values[column / 2][threadIdx.x]; }
};

struct AnchorStates {
  OwnColumns x, y, log_prior;
};

// 0 if the features of `image` are finite, and else NaN. The warp reads each of its images once.
DEVICE float spoilt_features(const Job& job, u32 image) {
  const u32 first = __shfl_sync(ALL_LANES, image, 0);
  const u32 last = __shfl_sync(ALL_LANES, image, WARP - 1);
  float own = 0;
  for (u32 i = first; i <= last; ++i) {
    const float* features = job.features + u64(i) * job.width;
    const float found = warp_mean(job.width, [&](u32 k) { return 0 * features[k]; });
    if (i == image) own = found;
  }
  return own;
}

// A block for each TILE_ROWS draws.
extern "C" __global__ void __launch_bounds__(WARPGROUP) anchor(const Job job) {
  AnchorStates& s = ptx::shared_memory<AnchorStates>();
  const u32 index = blockIdx.x * TILE_ROWS + threadIdx.x / 2;
  const u32 image = min(index / job.n, job.images - 1);
  const auto store = [&](float* array, u32 c, float value) {
    if (index < job.images * job.n) array[u64(index) * job.state + c] = value;
  };

  const float* noise = job.noise + u64(index % job.noise_rows) * job.state;
  const float offset = spoilt_features(job, image);
  for_log_prior(job, image, [&](u32 c, float log_prior) {
    s.log_prior[c] = log_prior + offset;
    s.x[c] = s.y[c] = job.start(c, noise[c], s.log_prior[c]);
  });
#pragma unroll 1
  for (u32 e = 0; e < job.evaluations; ++e) {
    const Step step = job.steps[e];
    for_posterior(
        job, [&](u32 c) { return s.log_prior[c] + step.evidence * job.columns[c].spread * s.y[c]; },
        [&](u32 c, float posterior) {
          if (e == 0) store(job.posteriors, c, posterior);
          step.advance(job.columns[c].to_state(posterior), s.x[c], s.y[c]);
        });
  }
  for_own_columns({0, job.state}, [&](u32 c) { job.finish(c, s.y[c], store); });
}
