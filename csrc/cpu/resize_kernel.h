// Pillow's two passes of 8-bit resampling, bit for bit. inputs/resize.py makes the filters.
// In both, a lane holds one pixel, and the lanes lie across the axis that is summed over.
#pragma once

#include <utility>

#include "resize.h"
#include "simd.h"

namespace fastflow {
namespace {

INLINE int lesser(int a, int b) { return a < b ? a : b; }

// The first `count` pixels, or a whole vector if there are more.
INLINE Words load_pixels(const Word* from, int count) {
  if (count >= kLanes) return load<Words>(from);
  Words some = {};
  __builtin_memcpy(&some, from, count * sizeof(Word));
  return some;
}

template <int kFrom, int... kLane>
INLINE Words interleave(Words a, Words b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

INLINE void transpose_pixels(Words (&square)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Words next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kLanes / 2], lanes);
      next[2 * i + 1] = interleave<kLanes / 2>(square[i], square[i + kLanes / 2], lanes);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Output i of a filter, rounded and clipped to bytes. input(k) is the vector at position k.
template <class Input>
INLINE void convolve(const Filter& filter, int i, Input input, Ints (&colours)[3]) {
  const std::int32_t* weights = filter.weights + std::int64_t(i) * filter.taps;
  Words sums[3];
  for (Words& sum : sums) sum = Words{} + (1 << (kWeightBits - 1));
  for (int tap = 0; tap < filter.taps; ++tap) {
    const Words pixels = input(filter.starts[i] + tap);
    UNROLL for (int c = 0; c < 3; ++c) sums[c] += (pixels >> 8 * c & 255) * Word(weights[tap]);
  }
  UNROLL for (int c = 0; c < 3; ++c) {
    const Ints whole = Ints(sums[c]) >> kWeightBits;
    const Ints positive = whole > 0 ? whole : Ints{};
    colours[c] = positive < 255 ? positive : Ints{} + 255;
  }
}

template <class Input>
INLINE Words convolve_pixels(const Filter& filter, int i, Input input) {
  Ints colours[3];
  convolve(filter, i, input, colours);
  return Words(colours[0] | colours[1] << 8 | colours[2] << 16);
}

// The inputs that a filter reads. Its starts rise, or fall if it mirrors the axis.
struct Reach {
  int first, count;
  explicit Reach(const Filter& filter) {
    const int a = filter.starts[0], b = filter.starts[filter.outputs - 1];
    first = lesser(a, b);
    count = a + b - 2 * first + filter.taps;
  }
  int vectors() const { return (count + kLanes - 1) / kLanes; }
};

// Vectors from the heap. std::vector's code could be shared with another instruction set's build.
struct Vectors {
  Words* const at;
  explicit Vectors(std::int64_t count) : at(new Words[count]) {}
  Vectors(const Vectors&) = delete;
  ~Vectors() { delete[] at; }
};

// The first pass leaves squares, [bands][strips], of kLanes columns of kLanes rows each.
struct Squares {
  const int bands, strips;
  Vectors columns{std::int64_t(bands) * strips * kLanes};
  Words& column(int band, int x) const {
    return columns.at[std::int64_t(band) * strips * kLanes + x];
  }
};

void along_stored_rows(const Resize& r, Reach rows, const Squares& out) {
  const Reach reach(r.x);
  const Vectors turned(reach.vectors() * kLanes);
  for (int band = 0; band < out.bands; ++band) {
    for (int k = 0; k < reach.count; k += kLanes) {
      Words square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        const std::int64_t row = lesser(rows.first + band * kLanes + i, r.height - 1);
        const Word* from = r.pixels + row * r.width + reach.first + k;
        square[i] = load_pixels(from, r.width - reach.first - k);
      }
      transpose_pixels(square);
      UNROLL for (int i = 0; i < kLanes; ++i) turned.at[k + i] = square[i];
    }
    for (int x = 0; x < r.x.outputs; ++x) {
      out.column(band, x) =
          convolve_pixels(r.x, x, [&](int k) INLINE_LAMBDA { return turned.at[k - reach.first]; });
    }
  }
}

void along_stored_columns(const Resize& r, Reach rows, const Squares& out) {
  for (int x = 0; x < r.x.outputs; ++x) {
    for (int band = 0; band < out.bands; ++band) {
      const int column = rows.first + band * kLanes;
      out.column(band, x) = convolve_pixels(r.x, x, [&](std::int64_t k) INLINE_LAMBDA {
        return load_pixels(r.pixels + k * r.width + column, r.width - column);
      });
    }
  }
}

void resize(const Resize& r) {
  using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
  const Reach rows(r.y);
  const Squares narrow{rows.vectors(), (r.x.outputs + kLanes - 1) / kLanes};
  r.transposed ? along_stored_columns(r, rows, narrow) : along_stored_rows(r, rows, narrow);

  const Vectors strip(narrow.bands * kLanes);
  for (int x = 0; x < r.x.outputs; x += kLanes) {
    const int width = lesser(kLanes, r.x.outputs - x);
    for (int band = 0; band < narrow.bands; ++band) {
      Words square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = narrow.column(band, x + lesser(i, width - 1));
      }
      transpose_pixels(square);
      UNROLL for (int i = 0; i < kLanes; ++i) strip.at[band * kLanes + i] = square[i];
    }
    for (int y = 0; y < r.y.outputs; ++y) {
      Ints colours[3];
      convolve(r.y, y, [&](int k) INLINE_LAMBDA { return strip.at[k - rows.first]; }, colours);
      UNROLL for (int c = 0; c < 3; ++c) {
        std::uint8_t* to = r.out + (std::int64_t(c) * r.y.outputs + y) * r.x.outputs + x;
        const Bytes bytes = __builtin_convertvector(colours[c], Bytes);
        if (width == kLanes) {
          store(to, bytes);
        } else {
          __builtin_memcpy(to, &bytes, width);
        }
      }
    }
  }
}

}  // namespace
}  // namespace fastflow
