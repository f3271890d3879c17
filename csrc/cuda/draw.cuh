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

  DEVICE void start(bool paused) {
    const float* noise = job.noise + u64(index % job.noise_rows) * job.state;
    for_own_columns({job.state, PADDED}, [&](u32 c) { tile.io(row, c) = 0; });
    if (paused) return for_columns([&](u32 c) { tile.y(row, c) = load(job.paused, c); });
    for_columns([&](u32 c) {
      const float x = job.start(c, noise[c], log_prior[c]);
      tile.y(row, c) = x;
      store(job.draws, c, x);
    });
  }

  DEVICE void write_input(const Step& e) {
    for_columns([&](u32 c) {
      const u32 pair = ptx::pack(e.input_scale * tile.y(row, c), expf(log_prior[c]));
      tile.io(row, c) = __uint_as_float(pair);
    });
  }

  // Through the evaluation's own step, and those that hold its net.
  DEVICE void advance(const Evaluation& evaluation, bool first) {
    Step e = evaluation.step;
    const auto net = [&](u32 c) {
      return tile.io(row, c) * job.columns[c].out_scale + job.columns[c].out_bias;
    };
    const auto step = [&](u32 c, float out) {
      float x = load(job.draws, c);
      e.advance(out, x, tile.y(row, c));
      store(job.draws, c, x);
    };
    if (!job.posteriors) return for_columns([&](u32 c) { step(c, net(c)); });

    for_columns([&](u32 c) {
      const float out = net(c);
      // 0·out is NaN where out overflowed to −inf, which the softmax would take for certainty.
      tile.io(row, c) = log_prior[c] + out + 0 * out;
    });
    const auto logit = [&](u32 c) {
      return tile.io(row, c) + e.evidence * job.columns[c].spread * tile.y(row, c);
    };
#pragma unroll 1
    for (u32 next = u32(evaluation.held_begin);; e = job.steps[next++], first = false) {
      for_posterior(job, logit, [&](u32 c, float posterior) {
        if (first) store(job.posteriors, c, posterior);
        step(c, job.columns[c].to_state(posterior));
      });
      if (next == u32(evaluation.held_end)) break;
    }
  }

  DEVICE void pause() const {
    for_columns([&](u32 c) { store(job.paused, c, tile.y(row, c)); });
  }

  DEVICE void write_result() const {
    const auto keep = [&](float* array, u32 c, float value) { store(array, c, value); };
    for_columns([&](u32 c) { job.finish(c, tile.y(row, c), keep); });
  }
};
