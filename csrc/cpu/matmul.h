// Rows times a packed Matrix, in float32 or in 16-bit fixed point. Outputs lie across the lanes,
// so any number of rows costs no padding, and an input that is 0 in every row can be skipped.
#pragma once

#include "simd.h"

namespace fastflow {
namespace {

// In both kinds of arithmetic, columns(weights, first, last, out) gives one panel's weights for a
// word whose inputs are `first` and `last`, and put(row, k, values) writes inputs from k on.
struct Float32 {
  using Sum = Floats;
  static constexpr int kPerWord = 1;

  INLINE static void columns(const Word* weights, std::int64_t k, std::int64_t, Ints* out) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) out[v] =
        load<Ints>(weights + k * kPanel + v * kLanes);
  }
  INLINE static Sum multiply_add(Sum sum, const Word* input, Ints weights) {
    return sum + load<float>(input) * Floats(weights);
  }
  INLINE static Floats value(Sum sum, const float*, int, const Matrix&, int) { return sum; }
  INLINE static void put(Word* row, int k, Floats values, float) { store(row + k, values); }
};

// The instruction multiplies two inputs at once. Pairing their weights here, and not when they are
// packed, costs a shuffle that six rows share, and lets any two inputs that are on form a pair.
struct Fixed16 {
  using Sum = Ints;
  static constexpr int kPerWord = 2;

  INLINE static void columns(const Word* weights, std::int64_t first, std::int64_t last,
                             Ints* out) {
    UNROLL for (int v = 0; v < kPanelVectors / 2; ++v) {
      const Ints a = load<Ints>(weights + first * (kPanel / 2) + v * kLanes);
      const Ints b = load<Ints>(weights + last * (kPanel / 2) + v * kLanes);
      out[2 * v] = zip_low(a, b);
      out[2 * v + 1] = zip_high(a, b);
    }
  }
  INLINE static Sum multiply_add(Sum sum, const Word* input, Ints weights) {
    return add_pair_products(sum, Ints(*input + Words{}), weights);
  }
  INLINE static Floats value(Sum sum, const float* steps, int row, const Matrix& w, int output) {
    return __builtin_convertvector(sum, Floats) * (load(w.steps + output) * steps[row]);
  }
  INLINE static void put(Word* row, int k, Floats values, float factor) {
    store_int16(reinterpret_cast<std::int16_t*>(row) + k, round_to_int(values * factor));
  }
};

// Writes input(row, k), for k = 0, kLanes, ... below `inputs`, as rows of words, and returns how
// many words a row takes. If Sparse, inputs that are 0 in every row are left out, and `active`
// lists the others. Up to a vector of values may be written past the end of each.
template <class Math, bool Sparse, int Rows, class Input>
INLINE int encode(int inputs, Input input, Word* words, int stride, float* steps, int* active) {
  float factors[Rows] = {};
  if (Math::kPerWord == 2) {
    Floats squares[Rows] = {};
    for (int k = 0; k < inputs; k += kLanes) {
      UNROLL for (int r = 0; r < Rows; ++r) squares[r] += input(r, k) * input(r, k);
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      // A length that is infinite or NaN makes the step so too, and with it the row's outputs.
      const float length = __builtin_sqrtf(sum_lanes(squares[r]) + 1e-30f);
      factors[r] = kFixedNorm / length;
      steps[r] = length * (1 / kFixedNorm);
    }
  }
  int count = 0;
  for (int k = 0; k < inputs; k += kLanes) {
    Floats values[Rows];
    Ints any{};
    UNROLL for (int r = 0; r < Rows; ++r) any |= Ints(values[r] = input(r, k));
    const Selection on = Sparse ? select_nonzero(any & 0x7fffffff) : Selection{{}, kLanes};
    if (Sparse) store(active + count, on.lanes + k);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats kept = Sparse ? permute(values[r], on.lanes) : values[r];
      Math::put(words + r * stride, count, kept, factors[r]);
    }
    count += on.count;
  }
  if (Sparse && count % Math::kPerWord) {
    UNROLL for (int r = 0; r < Rows; ++r) Math::put(words + r * stride, count, Floats{}, 1);
    active[count++] = 0;
  }
  return count / Math::kPerWord;
}

// A few rows of words.
struct Group {
  const Word* words;
  int row_stride, word_stride;
  const float* steps;  // for Fixed16
  const int* active;   // the inputs in the words, if Sparse
  int count;           // of words
};

// Calls finish(row, output, values) for each vector of one panel of the product.
// Meanwhile it fetches a cache line from `ahead` per word, for the caller's next panel.
template <class Math, bool Sparse, int Rows, class Finish>
INLINE void multiply(const Group& in, const Matrix& w, int panel, const Word* ahead,
                     Finish finish) {
  const Word* weights = w.data + std::int64_t(panel) * w.words * kPanel;
  typename Math::Sum sums[Rows][kPanelVectors] = {};
  for (std::int64_t i = 0; i < in.count; ++i) {
    const std::int64_t first = Math::kPerWord * i, last = first + Math::kPerWord - 1;
    Ints columns[kPanelVectors];
    Math::columns(weights, Sparse ? in.active[first] : first, Sparse ? in.active[last] : last,
                  columns);
    if (Sparse) __builtin_prefetch(ahead + 16 * i, 0, 2);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Word* input = in.words + r * in.row_stride + i * in.word_stride;
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = Math::multiply_add(sums[r][v], input, columns[v]);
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
      case 1:
        body(group, first, Count<1>{});
        break;
      case 2:
        body(group, first, Count<2>{});
        break;
      case 3:
        body(group, first, Count<3>{});
        break;
      case 4:
        body(group, first, Count<4>{});
        break;
      case 5:
        body(group, first, Count<5>{});
        break;
      default:
        body(group, first, Count<6>{});
    }
    first += size;
  }
}

}  // namespace
}  // namespace fastflow
