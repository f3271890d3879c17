// Rows times a packed Matrix, in float32 or in 16-bit fixed point. Outputs lie across the lanes,
// so any number of rows costs no padding, and an input that is 0 in every row can be skipped.
#pragma once

#include "simd.h"

namespace fastflow {
namespace {

// encode(count, words, input) writes the values input(0), input(kLanes), ... as words, and returns
// what one step of them is worth.
struct Float32 {
  using Sum = Floats;
  static constexpr int kPerWord = 1;
  static constexpr Word kMagnitude = 0x7fffffff;

  INLINE static Sum multiply_add(Sum sum, const Word* input, Words weights) {
    return sum + load<float>(input) * Floats(weights);
  }
  INLINE static Floats value(Sum sum, const float*, int, const Matrix&, int) { return sum; }

  template <class Input>
  INLINE static float encode(int count, Word* words, Input input) {
    for (int k = 0; k < count; k += kLanes) store(words + k, input(k));
    return 1;
  }
};

struct Fixed16 {
  using Sum = Ints;
  static constexpr int kPerWord = 2;
  static constexpr Word kMagnitude = 0xffffffff;

  INLINE static Sum multiply_add(Sum sum, const Word* input, Words weights) {
    return add_pair_products(sum, Ints(*input + Words{}), Ints(weights));
  }
  INLINE static Floats value(Sum sum, const float* steps, int row, const Matrix& w, int output) {
    return __builtin_convertvector(sum, Floats) * (load(w.steps + output) * steps[row]);
  }

  template <class Input>
  INLINE static float encode(int count, Word* words, Input input) {
    Floats low_squares{}, high_squares{};
    for (int k = 0; k < count; k += kLanes) {
      const Floats low = input(k), high = input(k + count);
      low_squares += low * low;
      high_squares += high * high;
    }
    // A length that is infinite or NaN makes the step so too, and with it all of the row's outputs.
    const float length = __builtin_sqrtf(sum_lanes(low_squares + high_squares) + 1e-30f);
    const float factor = kFixedNorm / length;
    for (int k = 0; k < count; k += kLanes) {
      const Words low = Words(round_to_int(input(k) * factor));
      const Words high = Words(round_to_int(input(k + count) * factor));
      store(words + k, (low & 0xffff) | (high << 16));
    }
    return length * (1 / kFixedNorm);
  }
};

// A few rows of words.
struct Group {
  const Word* words;
  int row_stride, word_stride;
  const float* steps;  // for Fixed16
  const int* active;   // the words to visit, if Sparse
  int count;           // how many words that is
};

// Calls finish(row, output, values) for each vector of one panel of the product.
// Meanwhile it fetches a cache line from `ahead` per word, for the caller's next panel.
template <class Math, bool Sparse, int Rows, class Finish>
INLINE void multiply(const Group& in, const Matrix& w, int panel, const Word* ahead, Finish finish) {
  const Word* weights = w.data + std::int64_t(panel) * w.words * kPanel;
  typename Math::Sum sums[Rows][kPanelVectors] = {};
  for (int i = 0; i < in.count; ++i) {
    const std::int64_t k = Sparse ? in.active[i] : i;
    if (Sparse) __builtin_prefetch(ahead + 16 * i, 0, 2);
    Words column[kPanelVectors];
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      column[v] = load<Words>(weights + k * kPanel + v * kLanes);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Word* input = in.words + r * in.row_stride + k * in.word_stride;
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = Math::multiply_add(sums[r][v], input, column[v]);
      }
    }
  }
  UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const int output = panel * kPanel + v * kLanes;
    UNROLL for (int r = 0; r < Rows; ++r) {
      finish(r, output, Math::value(sums[r][v], in.steps, r, w, output));
    }
  }
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Cuts rows into groups of nearly equal size, and calls body(group, first_row, Count<rows>).
template <class Body>
INLINE void for_groups(int rows, Body body) {
  const int groups = (rows + kGroupRows - 1) / kGroupRows;
  const int small = rows / groups, larger = rows % groups;
  for (int group = 0, first = 0; group < groups; ++group) {
    const int size = small + (group < larger);
    static_assert(kGroupRows == 6);
    switch (size) {
      case 1: body(group, first, Count<1>{}); break;
      case 2: body(group, first, Count<2>{}); break;
      case 3: body(group, first, Count<3>{}); break;
      case 4: body(group, first, Count<4>{}); break;
      case 5: body(group, first, Count<5>{}); break;
      default: body(group, first, Count<6>{});
    }
    first += size;
  }
}

}  // namespace
}  // namespace fastflow
