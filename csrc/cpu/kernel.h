// The contract between the portable driver and the kernels, which are built once per instruction
// set. It holds plain data only: an inline function shared by those builds could be linked in its
// AVX-512 form and then run on a processor without it.
#pragma once

#include <cstdint>

namespace fastflow {

constexpr int kWidths[5] = {512, 256, 128, 256, 512};
constexpr int kOffsets[5] = {0, 512, 768, 896, 1152};  // of each block in the scales and the gates
constexpr int kUnits = 1664;
constexpr int kGates = 1152;
constexpr float kNormEps = 1e-5f;

// Rows that share each load of weights. Six rows of four vectors fill AVX-512's and NEON's
// registers, and six of two fill AVX2's.
constexpr int kGroupRows = 6;
// Rows that one thread takes through the whole solver. More would push the weights out of L2.
constexpr int kTileRows = 64;
constexpr int kTileGroups = (kTileRows + kGroupRows - 1) / kGroupRows;
// Rows are padded by a cache line, or those of a group would all compete for one set of L1.
constexpr int kPad = 16;

// Both sides of a 16-bit product are scaled to this length. By Cauchy-Schwarz no entry can then
// leave an int16, and no sum an int32, whatever the weights and features are.
constexpr float kFixedNorm = 32760.0f;

// What one lane multiplies: a float, or the int16 values of two inputs.
using Word = std::uint32_t;

struct Matrix {
  const Word* data;    // [outputs / panel][inputs][panel], as floats or as int16s
  const float* steps;  // [outputs], the value of one int16 step; only for 16 bits
  int words;           // that the inputs take
  int outputs;
};

struct Evaluation {
  float input_scale, evidence, u, v, to_y, to_x;
  float fresh;  // 0 if it holds the last net, which only an anchored head can
};

// fastflow/head/program.py, packed.
struct Program {
  bool half;
  bool anchored;
  bool unet;  // without one the head is anchored, and has no features, weights, scales or shifts
  bool keeps_prior;  // no UNet and no evidence at the first evaluation, so the mean is the prior
  int features;
  int state;
  int attributes;
  int evaluations;
  float noise_weight, prior_weight;
  const int* sizes;
  const float* inverse_temperature;
  Matrix gate, from_state, from_prior, hidden[4];
  const float* gate_bias;
  // A softmax is the same after a shift, so an anchored head leaves each attribute's first output
  // at 0 and computes the others relative to it. For two classes that halves the output layer.
  int outputs;              // that are computed, padded
  const int* out_columns;   // [outputs], where each goes in the state; padding goes past its end
  const float* out_weight;  // [outputs][512]
  const float* out_bias;
  Matrix wide_out;  // the same weights in 16 bits, if there are enough outputs to fill the lanes
  const float* scale;
  const float* shift;
  const Evaluation* table;
};

// A block of images on its way through the three stages.
struct Job {
  const float* features;  // [images][width]
  const float* logits;    // [images][state]
  const float* noise;     // [n][state], for each image if noise_stride is not 0
  std::int64_t noise_stride;
  const int* order;  // [n], the draws in the order to solve them
  int n, width;
  const bool* stop;  // which another thread may set; the outputs then mean nothing

  Word* normalised;   // [images][gate.words + kPad]
  float* steps;       // [images]
  float* log_prior;   // [images][state]
  float* prior;       // [images][state]
  float* gates;       // [images][kGates]
  float* from_prior;  // [images][512]
  float* from_noise;  // [n][512]: block 0's first product, if it is the same for all images

  float* draws;      // [images][n][state]
  float* posterior;  // [images][n][state], at the first evaluation, if the mean needs it
};

// One thread's working memory.
struct alignas(64) Tile {
  float h0[kTileRows][512 + kPad];  // and then h4 + h0
  float h1[kTileRows][256 + kPad];  // and then h3
  float h2[kTileRows][128 + kPad];
  Word words[kTileRows][512 + kPad];
  int active[kTileGroups][512 + kPad];
  int active_count[kTileGroups];
  float steps[kTileRows];
};

// FairCal. One call of a kernel takes at most this many pairs, or images: its scratch stays in L1.
constexpr int kPairRun = 512, kImageRun = 8 * kGroupRows;

// Columns of the embeddings that are multiplied at once. With 64, summing the lanes costs too much.
constexpr int kSlice = 128;

using Couple = int[2];

struct Embeddings {
  const float* values;   // [images][width]
  const float* lengths;  // [images]
  std::int64_t images;
  int width;
};

struct Centres {
  const float* values;  // [count / panel][width][panel], padded with zeros
  const float* halves;  // of their squared lengths, padded with infinity
  int count;
};

struct BetaMap {
  double a, b, c, size;
};

struct Resize;  // in resize.h

struct Kernels {
  const char* name;
  int lanes;
  int panel;  // outputs per panel of a Matrix
  // `scratch` holds gate.words * 2 floats.
  void (*read_image)(const Program&, const Job&, int image, float* scratch);
  // The panels of the gates are followed by those of from_prior.
  void (*condition)(const Program&, const Job&, int first_image, int images, int panel);
  // Fills from_noise, for some draws of the first image.
  void (*share)(const Program&, const Job&, std::int64_t first_row, int rows, Tile&, float* states);
  // `states` holds 8 * (state + 1) * kTileRows floats, and starts on a cache line.
  void (*solve)(const Program&, const Job&, std::int64_t first_row, int rows, Tile&, float* states);
  // The same without a UNet, in half as many `states`.
  void (*solve_anchor)(const Program&, const Job&, std::int64_t first_row, int rows, float* states);
  // An image's mean, if the program keeps the prior. After just one evaluation, also its draws.
  void (*keep_prior)(const Program&, const Job&, int image, float* states, float* mean);

  // Over `width` columns, at most kSlice. `pairs` and `sums` are padded to a multiple of the lanes.
  void (*add_dots)(const float* rows, std::int64_t stride, int width, const Couple* pairs,
                   int count, float* sums);
  void (*nearest)(const Embeddings&, const Centres&, std::int64_t first, int images, int* out);
  void (*beta)(const BetaMap*, double edge, const float* cosines, const Couple* sides, int count,
               double* out);
  void (*resize)(const Resize&);
};

}  // namespace fastflow
