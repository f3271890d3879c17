// What the host hands to the kernels. packing.py writes the arrays, and job.py mirrors `Job`.
#pragma once

#include <ptx.cuh>

// Where each block starts among an evaluation's units. Its gates start at the same place.
constexpr int BLOCK_0 = 0;
constexpr int BLOCK_1 = 512;
constexpr int BLOCK_2 = 768;
constexpr int BLOCK_3 = 896;
constexpr int BLOCK_4 = 1152;
constexpr int UNITS = 1664;
constexpr int GATES = BLOCK_4;

// One column of the state.
struct Column {
  float out_scale, out_bias, spread, uniform, inverse_temperature;
  float end;  // the column after its attribute's last

  DEVICE float to_state(float probability) const { return (probability - uniform) * spread; }
};

// A row of the solver's table, without its last column.
struct Step {
  float input_scale, evidence, u, v, to_y, to_x;

  DEVICE void advance(float out, float& x, float& y) const {
    const float slope = u * y + v * out;
    y = x + to_y * slope;
    x += to_x * slope;
  }
};

// An evaluation of the UNet. `solve` counts only these, so no turn ends while a net is held.
struct Evaluation {
  float4 affine[UNITS / 2];  // for two units: both scales, then both shifts
  Step step;
  float held_begin, held_end;  // the job's `steps` that follow it and hold its net
};

// What `condition` leaves for `solve`, for one image.
struct Conditioning {
  // Float16. Each 32 gates are ordered so that the 8 which a thread needs are adjacent.
  alignas(16) u16 gates[GATES];
  float log_prior[PADDED];
};

// The work of one launch of `solve`. A batch is the draws that one cluster holds. Turns go round
// `batches` of them from `first_batch`, and each turn takes its batch `length` evaluations further.
struct Turns {
  u32 first, first_batch, batches, length;
};

struct Job {
  const float* features;  // [images, width]
  const float* logits;    // [images, state]
  const float* noise;     // [noise_rows, state]
  Conditioning* conditioning;
  float* draws;       // [images, n, state]
  float* posteriors;  // like `draws`; null unless the head is anchored
  float* paused;      // like `draws`: y between turns; null if each batch has one turn
  u32 images, n, noise_rows;
  Turns turns;

  u32 width, state, evaluations;
  float noise_weight, prior_weight;
  const uint4* gate_weight;
  const float* gate_bias;
  const Column* columns;
  const void* first;  // block 0
  const void* trunk;  // blocks 1 to 4
  const void* last;   // the output layer
  const Evaluation* table;
  const Step* steps;  // every row; without a UNet there are no other arrays but `columns`

  DEVICE float start(u32 c, float noise, float log_prior) const {
    return noise_weight * noise + prior_weight * columns[c].to_state(expf(log_prior));
  }

  // A draw that overflowed at any evaluation must make its image's mean NaN.
  template <class Store>
  DEVICE void finish(u32 c, float y, Store store) const {
    const float spoilt = 0 * y;
    store(draws, c, y + spoilt);
    if (posteriors && spoilt != 0) store(posteriors, c, spoilt);
  }
};
