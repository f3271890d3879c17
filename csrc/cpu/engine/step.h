// The contract between fastflow/engines/native, the driver and the kernels. Plain data only, for
// the reason that ../kernel.h gives. fastflow/engines/native/steps.py says what each kind computes.
#pragma once

#include <cstdint>

#include "../kernel.h"

namespace fastflow::engine {

using Index = std::int64_t;

constexpr int kAxes = 6;

enum class Kind {
  kConvolution,
  kWinograd,
  kMatmul,
  kDepthwise,
  kMax,
  kMean,
  kMap,
  kNorm,
  kSoftmax
};
enum class Math { kFloat32, kInt16, kInt8 };
// kClamp is also none and ReLU.
enum class Activation {
  kClamp,
  kLeaky,
  kSigmoid,
  kSilu,
  kTanh,
  kGelu,
  kGeluTanh,
  kHardSigmoid,
  kHardSwish,
  kReciprocal,
  kSqrt
};

// Strided floats: a constant, or a part of a buffer in the working memory. Images that run together
// have their copies of a buffer end to end.
struct View {
  const float* constant;
  Index offset;
  Index place, size;  // of its buffer, for each image; both 0 where images take turns in it
  Index strides[kAxes];
  bool given;
};

// The right side of a product: [columns / panel][words][panel], with a narrower last panel. Each
// column's step follows, and then its sum.
struct Packed {
  const Word* data;
  int depth, columns;
};

struct Step {
  Kind kind;
  Math math;
  View out, x, y, z;
  int sizes[kAxes];          // of `out`, innermost last
  int height, width, depth;  // of `x`
  int window[2], stride[2], padding[2], dilation[2];
  const Word* weights;
  const float *gain, *bias;
  const int* bounds;  // of a pool's windows: [first, last) for each line, and then for each column
  Activation activation;
  float low, high;  // of kClamp. `low` is also the slope of kLeaky.
  float scale;      // a norm's epsilon, or a softmax's factor
  bool adds_last;   // whether `z` is added after the activation, and not before
  int tile;         // the side of Winograd's output
};

// One image's pixels, of any layout, and how they become floats.
struct Pixels {
  const void* data;
  Index strides[3];  // of the channels, lines and columns
  bool bytes;
  const float *gain, *bias;
};

// What one of `threads` threads is to do of a step.
struct Task {
  float* memory;
  int group;          // the images that share the memory
  int first, images;  // of those, the ones to compute
  int thread, threads;
  float* scratch;
  // For each image of the group: the sum of the steps of the rows that are narrowed.
  float* coarseness;
  Index coarseness_stride;
};

struct Kernels {
  const char* name;
  Index (*packed_words)(Math, int depth, int columns);
  // `scratch` holds a vector for each row.
  void (*pack)(Math, const float* matrix, Index row_stride, Index column_stride, int depth,
               int columns, Word* to, float* scratch);
  Index (*scratch_floats)(const Step&);
  void (*read)(const Pixels&, const Step&, const Task&);
  void (*run)(const Step&, const Task&);
};

}  // namespace fastflow::engine
