// The solver's arithmetic for one draw, in float32. A warp has the same 16 rows as in a product.
//
// Of the solver's two states, y is in shared memory. x is read once in an evaluation, and lives in
// the output array until the draw replaces it.
#pragma once

#include <shared.cuh>
#include <softmax.cuh>

struct Draw {
  const Job& job;
  Tile& tile;
  const u32 row = threadIdx.x % WARPGROUP / 2;
  const u32 index = tile.owners[row].index;
  const bool real = index < job.images * job.n;  // other rows store nothing
  const float* const log_prior = job.conditioning[tile.owners[row].image].log_prior;

  template <class Visit>
  DEVICE void for_columns(Visit visit) const {
    for_own_columns({0, job.state}, visit);
  }

  DEVICE void store(float* array, u32 c, float value) const {
    if (real) array[u64(index) * job.state + c] = value;
  }

  DEVICE float load(const float* array, u32 c) const {
    return real ? array[u64(index) * job.state + c] : 0;
  }

  DEVICE float to_state(u32 c, float probability) const {
    return (probability - job.columns[c].uniform) * job.columns[c].spread;
  }

  DEVICE void start(bool paused) {
    const float* noise = job.noise + u64(index % job.noise_rows) * job.state;
    for_own_columns({job.state, PADDED}, [&](u32 c) { tile.io(row, c) = 0; });
    if (paused) return for_columns([&](u32 c) { tile.y(row, c) = load(job.paused, c); });
    for_columns([&](u32 c) {
      const float x =
          job.noise_weight * noise[c] + job.prior_weight * to_state(c, expf(log_prior[c]));
      tile.y(row, c) = x;
      store(job.draws, c, x);
    });
  }

  DEVICE void write_input(const Evaluation& e) {
    for_columns([&](u32 c) {
      const u32 pair = ptx::pack(e.input_scale * tile.y(row, c), expf(log_prior[c]));
      tile.io(row, c) = __uint_as_float(pair);
    });
  }

  DEVICE void advance(const Evaluation& e, bool first) {
    const auto net = [&](u32 c) {
      return tile.io(row, c) * job.columns[c].out_scale + job.columns[c].out_bias;
    };
    const auto step = [&](u32 c, float out) {
      const float x = load(job.draws, c);
      const float slope = e.u * tile.y(row, c) + e.v * out;
      tile.y(row, c) = x + e.to_y * slope;
      store(job.draws, c, x + e.to_x * slope);
    };
    if (!job.posteriors) return for_columns([&](u32 c) { step(c, net(c)); });

    for_columns([&](u32 c) {
      const float out = net(c), evidence = e.evidence * job.columns[c].spread * tile.y(row, c);
      // 0·out is NaN where out overflowed to −inf, which the softmax would take for certainty.
      tile.io(row, c) = log_prior[c] + evidence + out + 0 * out;
    });
    softmax(
        job, [&](u32 c) { return tile.io(row, c); },
        [&](u32 c, float z, float total) {
          // The sum is between 1 and 128, where the fast division is as good as the exact one.
          const float posterior = __fdividef(expf(z), total);
          if (first) store(job.posteriors, c, posterior);
          step(c, to_state(c, posterior));
        });
  }

  DEVICE void pause() const {
    for_columns([&](u32 c) { store(job.paused, c, tile.y(row, c)); });
  }

  // A draw that overflowed at any evaluation must make its image's mean NaN.
  DEVICE void write_result() const {
    for_columns([&](u32 c) {
      const float y = tile.y(row, c), spoilt = 0 * y;
      store(job.draws, c, y + spoilt);
      if (job.posteriors && spoilt != 0) store(job.posteriors, c, spoilt);
    });
  }
};
