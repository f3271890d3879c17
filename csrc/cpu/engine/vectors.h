// What the kernels share: partial vectors, addresses, and each thread's part of a step.
#pragma once

#include "../simd.h"
#include "step.h"

namespace fastflow::engine {
namespace {

constexpr float kInfinity = __builtin_inff();

template <int N>
struct Fixed {
  static constexpr int value = N;
};

// Calls body(Fixed<n>), for n from 1 to Most.
template <int Most, class Body>
INLINE void with_fixed(int n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_fixed<Most - 1>(n, body);
  }
  body(Fixed<Most>{});
}

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a < b ? b : a; }
INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

// A step's arrays are followed by a vector of memory that may be read, so a plain load needs no
// mask. load_some gives zeros past `count`, which is positive. at_most keeps a NaN, as at_least
// does.
#if defined(__AVX512F__)

INLINE __mmask16 first_lanes(Index count) { return count < 16 ? (1u << count) - 1 : 0xffff; }
INLINE Floats load_some(const float* from, Index count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INLINE void store_some(float* to, Floats x, Index count) {
  if (count >= kLanes) return store(to, x);  // which a load can follow at once
  _mm512_mask_storeu_ps(to, first_lanes(count), x);
}
INLINE Floats at_most(Floats x, Floats ceiling) { return _mm512_maskz_min_ps(-1, ceiling, x); }
INLINE Floats square_root(Floats x) { return _mm512_maskz_sqrt_ps(-1, x); }

#else

INLINE Ints first_lanes(Index count) { return Ints{0, 1, 2, 3, 4, 5, 6, 7} < int(least(count, 8)); }
INLINE Floats load_some(const float* from, Index count) {
  return count < kLanes ? _mm256_maskload_ps(from, __m256i(first_lanes(count))) : load(from);
}
INLINE void store_some(float* to, Floats x, Index count) {
  if (count >= kLanes) return store(to, x);
  _mm256_maskstore_ps(to, __m256i(first_lanes(count)), x);
}
INLINE Floats at_most(Floats x, Floats ceiling) { return _mm256_min_ps(ceiling, x); }
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }

#endif

// Calls body(k, count) for each vector of a row, with a constant count for the whole ones.
template <class Body>
INLINE void for_vectors(Index size, Body body) {
  Index k = 0;
  for (; k + kLanes <= size; k += kLanes) body(k, kLanes);
  if (k < size) body(k, size - k);
}

INLINE Floats load_strided(const float* from, Index stride, Index count) {
  if (stride == 1) return load_some(from, count);
  if (stride == 0) return splat(*from);
  Floats x{};
  for (int lane = 0; lane < least(count, kLanes); ++lane) x[lane] = from[lane * stride];
  return x;
}

INLINE Floats absolute(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// In every lane.
INLINE Floats largest_lane(Floats x) {
  UNROLL for (int half = kLanes / 2; half; half /= 2) {
    Ints lanes{};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane ^ half;
    x = at_least(x, permute(x, lanes));
  }
  return x;
}

// Lane i holds the lanes of x[i], combined. That takes a quarter of the shuffles of one at a time.
template <int Count = kLanes, class Combine>
INLINE Floats combine_each(const Floats* x, Combine combine) {
  if constexpr (Count == 1) {
    return *x;
  } else {
    const Floats a = combine_each<Count / 2>(x, combine);
    const Floats b = combine_each<Count / 2>(x + Count / 2, combine);
    Ints even{};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) even[lane] = 2 * lane;
    return combine(__builtin_shuffle(a, b, even), __builtin_shuffle(a, b, even + 1));
  }
}

INLINE float* address(const View& view, const Task& task, Index image) {
  float* memory = view.constant ? const_cast<float*>(view.constant) : task.memory;
  return memory + view.offset + view.place * task.group + view.size * (task.first + image);
}

// A view's address for one index of the images and of the step's first `axes` axes together.
INLINE float* address(const View& view, const Step& step, const Task& task, int axes, Index index) {
  Index offset = 0;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (step.sizes[axis] == 1) continue;
    offset += index % step.sizes[axis] * view.strides[axis];
    index /= step.sizes[axis];
  }
  return address(view, task, index) + offset;
}

INLINE Index count_of(const Step& step, const Task& task, int axes) {
  Index count = task.images;
  for (int axis = 0; axis < axes; ++axis) count *= step.sizes[axis];
  return count;
}

struct Range {
  Index first, last;
  INLINE Index size() const { return last - first; }
  INLINE Range part(Index index, Index parts) const {
    return {first + size() * index / parts, first + size() * (index + 1) / parts};
  }
};

struct Share {
  Range rows, columns;
};

// A thread's rectangle, from the grid that finishes soonest. Whatever its size, a rectangle also
// costs as much as `more_rows` rows and `more_columns` columns would, for fetching their operands.
INLINE Share share(const Task& task, Index rows, Index columns, float more_rows,
                   float more_columns) {
  int across = 1;
  float best = kInfinity;
  for (int parts = 1; parts <= task.threads; ++parts) {
    const float cost = (divide_up(rows, task.threads / parts) + more_rows) *
                       (divide_up(columns, parts) + more_columns);
    if (cost < best) best = cost, across = parts;
  }
  const int down = task.threads / across;
  if (task.thread >= down * across) return {};
  const Range own = Range{0, columns}.part(task.thread % across, across);
  return {own.size() ? Range{0, rows}.part(task.thread / across, down) : Range{}, own};
}

// The sizes of an image-like output.
INLINE int lines_of(const Step& step) { return step.sizes[kAxes - 3]; }
INLINE int columns_of(const Step& step) { return step.sizes[kAxes - 2]; }
INLINE int channels_of(const Step& step) { return step.sizes[kAxes - 1]; }
constexpr int kLine = kAxes - 3, kColumn = kAxes - 2, kChannel = kAxes - 1;

}  // namespace
}  // namespace fastflow::engine
