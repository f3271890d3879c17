// What the resampling kernel is given. Like kernel.h, this holds plain data only.
#pragma once

#include <cstdint>

namespace fastflow {

constexpr int kWeightBits = 22;  // Pillow's: a pixel takes 8 more, and sign and overshoot 2

// Output i of an axis is the sum of `taps` inputs from starts[i] on, times weights[i].
struct Filter {
  const std::int32_t *starts, *weights;
  int outputs, taps;
};

struct Resize {
  const std::uint32_t* pixels;  // [height][width], each red, green, blue and a spare byte
  int height, width;
  bool transposed;  // whether the stored rows are the output's columns
  Filter x, y;      // along the output's rows, which comes first, and along its columns
  std::uint8_t* out;  // [3][y.outputs][x.outputs]
};

}  // namespace fastflow
