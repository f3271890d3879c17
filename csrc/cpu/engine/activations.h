// What follows a step's sums: a bias, a residual and an activation. Each keeps a NaN.
#pragma once

#include "vectors.h"

namespace fastflow::engine {
namespace {

template <int N>
INLINE Floats polynomial(Floats x, const float (&terms)[N]) {
  Floats sum = splat(terms[0]);
  UNROLL for (int i = 1; i < N; ++i) sum = sum * x + terms[i];
  return sum;
}

// 2^x for x below 127, within 2e-7 of itself. The terms are a minimax fit on [-1/2, 1/2].
INLINE Floats power_of_two(Floats x) {
  x = at_least(x, splat(-126));
  const Ints n = round_to_int(x);
  const Floats rest =
      polynomial(x - __builtin_convertvector(n, Floats),
                 {1.32647423e-3f, 9.67151798e-3f, 5.55073376e-2f, 0.24022242f, 0.693146978f, 1.0f});
  return rest * Floats((Words(n) + 127) << 23);
}

constexpr float kLog2E = 1.44269504f;

INLINE Floats over_one_plus_exp(Floats top, Floats minus) {
  return top / (1 + power_of_two(at_most(minus * -kLog2E, splat(126))));
}

// x Φ(x) within 7e-7. The terms are a minimax fit to log2 Φ(−|x|), and fall without a bound.
INLINE Floats gelu(Floats x) {
  const Floats size = absolute(x);
  const Floats tail = polynomial(size, {-5.00262948e-4f, 7.28240222e-3f, -5.23433007e-2f,
                                        -0.459414013f, -1.15105208f, -1.00000185f});
  return relu(x) - size * power_of_two(tail);
}

INLINE Floats clamp(Floats x, float low, float high) {
  return at_most(at_least(x, splat(low)), splat(high));
}

// Calls body(function), so that the choice is made outside the caller's loops.
template <class Body>
INLINE void with_activation(const Step& step, Body body) {
  const float low = step.low, high = step.high;
  const auto gate = [](Floats x) INLINE_LAMBDA { return clamp(x * (1.0f / 6) + 0.5f, 0, 1); };
  switch (step.activation) {
    case Activation::kClamp:
      return body([=](Floats x) INLINE_LAMBDA { return clamp(x, low, high); });
    case Activation::kLeaky:
      return body([=](Floats x) INLINE_LAMBDA { return x < 0 ? x * low : x; });
    case Activation::kSigmoid:
      return body([](Floats x) INLINE_LAMBDA { return over_one_plus_exp(splat(1), x); });
    case Activation::kSilu:
      return body([](Floats x) INLINE_LAMBDA { return over_one_plus_exp(x, x); });
    case Activation::kTanh:
      return body([](Floats x) INLINE_LAMBDA { return over_one_plus_exp(splat(2), x + x) - 1; });
    case Activation::kGelu:
      return body([](Floats x) INLINE_LAMBDA { return gelu(x); });
    case Activation::kGeluTanh:
      return body([](Floats x) INLINE_LAMBDA {
        return over_one_plus_exp(x, x * (1.59576912f + 0.0713548163f * x * x));
      });
    case Activation::kHardSigmoid:
      return body(gate);
    case Activation::kHardSwish:
      return body([=](Floats x) INLINE_LAMBDA { return x * gate(x); });
    case Activation::kReciprocal:
      return body([](Floats x) INLINE_LAMBDA { return 1 / x; });
    case Activation::kSqrt:
      return body([](Floats x) INLINE_LAMBDA { return square_root(x); });
  }
}

// Rows of a dense output. `put` does what costs little while a sum is in its register, and `finish`
// does the rest while the rows are in L1.
struct Sink {
  float* out;
  Index stride;
  const float* bias;            // or null
  const float *before, *after;  // residuals, laid out as `out` is, or null
  float low = -kInfinity, high = kInfinity;
  const Step* unfinished = nullptr;

  INLINE Sink at(Index row, Index column) const {
    Sink moved = *this;
    const Index offset = row * stride + column;
    moved.out += offset;
    if (bias) moved.bias += column;
    if (before) moved.before += offset;
    if (after) moved.after += offset;
    return moved;
  }

  INLINE Floats bias_at(Index column) const { return bias ? load(bias + column) : Floats{}; }

  // `x` has its bias.
  INLINE void put(Index offset, Floats x, Index count) const {
    if (before) x += load(before + offset);
    store_some(out + offset, clamp(x, low, high), count);
  }

  // The same for one vector of each of some rows.
  template <int R>
  INLINE void put(Index offset, Floats (&x)[R], Index count) const {
    if (before) {
      UNROLL for (int r = 0; r < R; ++r) x[r] += load(before + offset + r * stride);
    }
    UNROLL for (int r = 0; r < R; ++r) x[r] = clamp(x[r], low, high);
    if (count >= kLanes) {
      UNROLL for (int r = 0; r < R; ++r) store(out + offset + r * stride, x[r]);
    } else {
      UNROLL for (int r = 0; r < R; ++r) store_some(out + offset + r * stride, x[r], count);
    }
  }

  INLINE void finish(Index rows, Index columns) const {
    if (unfinished) activate(*unfinished, out, after, stride, rows, columns);
  }

  __attribute__((noinline)) static void activate(const Step& step, float* out, const float* after,
                                                 Index stride, Index rows, Index columns) {
    if (columns == stride) columns *= rows, rows = 1;
    with_activation(step, [&](auto function) INLINE_LAMBDA {
      for (Index row = 0; row < rows; ++row) {
        for_vectors(columns, [&](Index k, Index count) INLINE_LAMBDA {
          const Index at = row * stride + k;
          const Floats x = function(load(out + at));
          store_some(out + at, after ? x + load(after + at) : x, count);
        });
      }
    });
  }
};

INLINE Sink sink_of(const Step& step, const Task& task) {
  const float* residual = step.z.given ? address(step.z, task, 0) : nullptr;
  Sink sink = {address(step.out, task, 0), step.out.strides[kColumn], step.bias,
               step.adds_last ? nullptr : residual, step.adds_last ? residual : nullptr};
  if (step.activation == Activation::kClamp && !step.adds_last) {
    sink.low = step.low, sink.high = step.high;
  } else {
    sink.unfinished = &step;
  }
  return sink;
}

}  // namespace
}  // namespace fastflow::engine
