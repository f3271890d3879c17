// FairCal's kernels. A result depends on its own image or pair alone, never on its neighbours.
#pragma once

#include "matmul.h"

namespace fastflow {
namespace {

// Products whose lanes add up to the dot product.
INLINE Floats products(const float* a, const float* b, int width) {
  Floats sum = {};
  if (width < kLanes) {
    for (int k = 0; k < width; ++k) sum += Floats{a[k]} * b[k];
    return sum;
  }
  if (const int rest = width % kLanes) {  // by way of the last whole vector, which overlaps
    Ints lanes;
    UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    const Floats last = load(a + width - kLanes) * load(b + width - kLanes);
    sum = lanes >= kLanes - rest ? last : sum;
  }
  for (int k = 0; k + kLanes <= width; k += kLanes) sum += load(a + k) * load(b + k);
  return sum;
}

// With N = kLanes, lane i is the sum of the lanes of vector(first + i).
template <int N, class Vector>
INLINE Floats sum_each(int first, Vector vector) {
  if constexpr (N == 1) {
    return vector(first);
  } else {
    const Floats left = sum_each<N / 2>(first, vector);
    return add_neighbours(left, sum_each<N / 2>(first + N / 2, vector));
  }
}

void add_dots(const float* rows, std::int64_t stride, int width, const Couple* pairs, int count,
              float* sums) {
  const auto run = [&](int columns) INLINE_LAMBDA {
    for (int first = 0; first < count; first += kLanes) {
      const Floats dots = sum_each<kLanes>(first, [&](int i) INLINE_LAMBDA {
        return products(rows + pairs[i][0] * stride, rows + pairs[i][1] * stride, columns);
      });
      store(sums + first, load(sums + first) + dots);
    }
  };
  width == kSlice ? run(kSlice) : run(width);
}

// For each lane, the best centre so far.
struct Best {
  Floats score;
  Ints centre;
};

// Rows images against Vectors vectors of centres, from `first` on.
template <int Rows, int Vectors>
INLINE void compare(const float* rows, const float* lengths, int width, const Centres& centres,
                    int first, Best* best) {
  const float* panel = centres.values + std::int64_t(first) * width;
  Floats sums[Rows][Vectors] = {};
  for (std::int64_t k = 0; k < width; ++k) {
    Floats columns[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(panel + k * kPanel + v * kLanes);
    // The next images, by address since there may be none.
    __builtin_prefetch((const void*)(std::uintptr_t(rows) + 4 * Rows * (width + k)), 0, 2);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const float value = rows[std::int64_t(r) * width + k];
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += value * columns[v];
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats score = sums[r][v] - lengths[r] * load(centres.halves + first + v * kLanes);
      const Ints better = score > best[r].score;
      best[r] = {better ? score : best[r].score, better ? first + v * kLanes : best[r].centre};
    }
  }
}

void nearest(const Embeddings& e, const Centres& centres, std::int64_t start, int images,
             int* out) {
  Best best[kImageRun];
  for (int i = 0; i < images; ++i) best[i] = {splat(-__builtin_inff()), Ints{}};
  for (int first = 0; first < centres.count; first += kPanel) {
    // The last panel is only as wide as it needs: 100 centres take 112 lanes of AVX-512, not 128.
    const int vectors = (centres.count - first + kLanes - 1) / kLanes;
    for_groups(images, [&](int, int row, auto rows) INLINE_LAMBDA {
      const auto run = [&](auto wide) INLINE_LAMBDA {
        compare<rows.value, wide.value>(e.values + (start + row) * e.width, e.lengths + start + row,
                                        e.width, centres, first, best + row);
      };
      if (vectors >= kPanelVectors) return run(Count<kPanelVectors>{});
      if (vectors == kPanelVectors - 1) return run(Count<kPanelVectors - 1>{});
      run(Count<kPanelVectors / 2>{});
    });
  }
  for (int i = 0; i < images; ++i) {
    const auto [score, centre] = best[i];
    int top = 0;
    for (int lane = 1; lane < kLanes; ++lane) {
      const bool first_of_equals = score[lane] == score[top] && centre[lane] < centre[top];
      if (score[lane] > score[top] || first_of_equals) top = lane;
    }
    out[start + i] = centre[top] + top;
  }
}

// Probabilities are float64, as in float32 the surest matches would all tie at 1.
constexpr int kDoubleLanes = kLanes / 2;
using Doubles = double __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint64_t __attribute__((vector_size(4 * kLanes)));
constexpr double kWhole = 0x1.8p52;  // added to a number, it leaves it rounded in the low bits
constexpr double kLn2High = 0x1.62e42fee00000p-1, kLn2Low = 0x1.a39ef35793c76p-33;

INLINE Doubles clamp(Doubles x, double low, double high) {
  return x < low ? low : x > high ? high : x;
}

// With the even and odd terms apart, since one long chain of multiplications would wait on itself.
template <int Terms, class Coefficient>
INLINE Doubles polynomial(Doubles x, Coefficient coefficient) {
  Doubles even = coefficient(Terms - 2) - Doubles{}, odd = coefficient(Terms - 1) - Doubles{};
  UNROLL for (int k = Terms - 4; k >= 0; k -= 2) {
    even = even * (x * x) + coefficient(k);
    odd = odd * (x * x) + coefficient(k + 1);
  }
  return odd * x + even;
}

// For x = 2^n m with m near 1, ln m = 2 atanh(s) with s = (m - 1) / (m + 1), which is under 0.172.
INLINE Doubles log_positive(Doubles x) {
  const Bits exponent = Bits(x * 1.4142135623730951) >> 52;
  const Doubles m = Doubles(Bits(x) - ((exponent - 1023) << 52));
  const Doubles n = Doubles(Bits(kWhole - Doubles{}) + exponent) - (kWhole + 1023);
  const Doubles s = (m - 1) / (m + 1);
  const Doubles series = polynomial<10>(s * s, [](int k) { return 2.0 / (2 * k + 1); });
  return n * kLn2High + (n * kLn2Low + s * series);
}

// e^-z is 2^n times a Taylor series in -z - n ln 2.
INLINE Doubles sigmoid(Doubles z) {
  const Doubles x = clamp(-z, -709, 709), rounded = x * 1.4426950408889634 + kWhole;
  const Doubles n = rounded - kWhole, r = (x - n * kLn2High) - n * kLn2Low;
  const Doubles series = polynomial<14>(r, [](int k) { return 1 / __builtin_tgamma(k + 1); });
  return 1 / (1 + series * Doubles((Bits(rounded) + 1023) << 52));
}

// fastflow/faircal/maps.py, for beta maps. Short loops let the series of several vectors overlap.
void beta(const BetaMap* maps, double edge, const float* cosines, const Couple* sides, int count,
          double* out) {
  alignas(64) double p[kPairRun], q[kPairRun], z[2][kPairRun], sizes[2][kPairRun];
  const int padded = (count + kDoubleLanes - 1) / kDoubleLanes * kDoubleLanes;
  for (int i = 0; i < count; ++i) p[i] = cosines[i];
  for (int i = count; i < padded; ++i) p[i] = z[0][i] = z[1][i] = 0, sizes[0][i] = sizes[1][i] = 1;
  for (int i = 0; i < padded; i += kDoubleLanes) {
    const Doubles own = clamp((load<Doubles>(p + i) + 1) * 0.5, edge, 1 - edge);
    store(p + i, log_positive(own));
    store(q + i, log_positive(1 - own));
  }
  for (int i = 0; i < count; ++i) {
    const int a = sides[i][0], b = sides[i][1], low = a < b ? a : b;
    const int both[2] = {low, a + b - low};  // so that a pair's order changes no bit
    UNROLL for (int side = 0; side < 2; ++side) {
      const BetaMap& map = maps[both[side]];
      z[side][i] = __builtin_fma(-map.b, q[i], __builtin_fma(map.a, p[i], map.c));
      sizes[side][i] = map.size;
    }
  }
  for (int i = 0; i < padded; i += kDoubleLanes) {
    const Doubles own = load<Doubles>(sizes[0] + i), other = load<Doubles>(sizes[1] + i);
    const Doubles total =
        sigmoid(load<Doubles>(z[0] + i)) * own + sigmoid(load<Doubles>(z[1] + i)) * other;
    store(p + i, total / (own + other));
  }
  __builtin_memcpy(out, p, count * sizeof(double));
}

}  // namespace
}  // namespace fastflow
