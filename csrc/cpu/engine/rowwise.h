// Steps that go along the innermost axis: elementwise maps, norms, softmaxes, and the pixels.
#pragma once

#include "activations.h"

namespace fastflow::engine {
namespace {

// Calls body(out, x, y, z) for each of a thread's rows. A view that is not given has no address.
template <class Body>
INLINE void for_rows(const Step& step, const Task& task, Range rows, Body body) {
  const View* views[] = {&step.out, &step.x, &step.y, &step.z};
  for (Index row = rows.first; row < rows.last;) {
    const Index end = least(rows.last, (row / columns_of(step) + 1) * columns_of(step));
    float* at[4];
    Index strides[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      at[i] = views[i]->given ? address(*views[i], step, task, kChannel, row) : nullptr;
      strides[i] = views[i]->strides[kColumn];
    }
    for (; row < end; ++row) {
      body(at[0], at[1], at[2], at[3]);
      UNROLL for (int i = 0; i < 4; ++i) at[i] += strides[i];
    }
  }
}

INLINE Range share_rows(const Step& step, const Task& task) {
  return Range{0, count_of(step, task, kChannel)}.part(task.thread, task.threads);
}

// out = activation(x y + z), where the last axis of `out` is dense.
inline void map(const Step& step, const Task& task) {
  const Index size = channels_of(step);
  const Share own = share(task, count_of(step, task, kChannel), divide_up(size, kLanes), 0, 4);
  const Index first = own.columns.first * kLanes, last = least(own.columns.last * kLanes, size);
  const Index along[] = {step.x.strides[kChannel], step.y.strides[kChannel],
                         step.z.strides[kChannel]};
  with_activation(step, [&](auto function) INLINE_LAMBDA {
    for_rows(step, task, own.rows, [&](float* out, float* x, float* y, float* z) INLINE_LAMBDA {
      for_vectors(last - first, [&](Index k, Index count) INLINE_LAMBDA {
        k += first;
        Floats value = load_strided(x + k * along[0], along[0], count);
        if (y) value *= load_strided(y + k * along[1], along[1], count);
        if (z) value += load_strided(z + k * along[2], along[2], count);
        store_some(out + k, function(value), count);
      });
    });
  });
}

// `x` where there are `count` lanes, and `rest` in the others.
INLINE Floats some_lanes(Floats x, Index count, float rest) {
  Ints lanes{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return count == kLanes ? x : lanes < int(count) ? x : splat(rest);
}

inline void norm(const Step& step, const Task& task) {
  const Index size = channels_of(step);
  const float *gain = step.gain, *bias = step.bias, share = 1.0f / size, epsilon = step.scale;
  const auto row = [&](float* out, float* x, float*, float*) INLINE_LAMBDA {
    Floats sum{}, squares{};
    for_vectors(size, [&](Index k, Index count) INLINE_LAMBDA { sum += load_some(x + k, count); });
    const float mean = sum_lanes(sum) * share;
    for_vectors(size, [&](Index k, Index count) INLINE_LAMBDA {
      const Floats centred = some_lanes(load(x + k) - mean, count, 0);
      squares += centred * centred;
    });
    const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) * share + epsilon);
    for_vectors(size, [&](Index k, Index count) INLINE_LAMBDA {
      store_some(out + k, (load(x + k) - mean) * factor * load(gain + k) + load(bias + k), count);
    });
  };
  for_rows(step, task, share_rows(step, task), row);
}

// out = softmax(scale x), for a positive scale.
inline void softmax(const Step& step, const Task& task) {
  const Index size = channels_of(step);
  const float scale = step.scale * kLog2E;
  const auto row = [&](float* out, float* x, float*, float*) INLINE_LAMBDA {
    Floats tops = splat(-kInfinity), sum{};
    for_vectors(size, [&](Index k, Index count) INLINE_LAMBDA {
      tops = at_least(tops, some_lanes(load(x + k), count, -kInfinity));
    });
    tops = largest_lane(tops);
    for_vectors(size, [&](Index k, Index count) INLINE_LAMBDA {
      const Floats power = some_lanes(power_of_two((load(x + k) - tops) * scale), count, 0);
      store(task.scratch + k, power);
      sum += power;
    });
    const float factor = 1 / sum_lanes(sum);
    for_vectors(size, [&](Index k, Index count) INLINE_LAMBDA {
      store_some(out + k, load(task.scratch + k) * factor, count);
    });
  };
  for_rows(step, task, share_rows(step, task), row);
}

// One line of pixels, as floats with the channels innermost. The compiler vectorises the two usual
// layouts, whose strides it is told.
template <class T>
INLINE void read_line(const T* __restrict from, Index plane, Index pixel, Index channels,
                      Index width, const Pixels& in, float* __restrict out) {
  const auto each = [&](Index plane, Index pixel, Index channels) INLINE_LAMBDA {
    const float* __restrict gain = in.gain, * __restrict bias = in.bias;
    for (Index at = 0; at < width; ++at) {
      for (Index c = 0; c < channels; ++c) {
        out[at * channels + c] = float(from[c * plane + at * pixel]) * gain[c] + bias[c];
      }
    }
  };
  if (channels == 3 && pixel == 1) return each(plane, 1, 3);
  if (channels == 3 && pixel == 3 && plane == 1) return each(1, 3, 3);
  each(plane, pixel, channels);
}

inline void read(const Pixels& in, const Step& step, const Task& task) {
  const Range lines = Range{0, lines_of(step)}.part(task.thread, task.threads);
  const Index width = columns_of(step), channels = channels_of(step);
  for (Index line = lines.first; line < lines.last; ++line) {
    const auto from = [&](auto* data) INLINE_LAMBDA {
      read_line(data + line * in.strides[1], in.strides[0], in.strides[2], channels, width, in,
                address(step.out, task, 0) + line * width * channels);
    };
    in.bytes ? from(static_cast<const std::uint8_t*>(in.data))
             : from(static_cast<const float*>(in.data));
  }
}

}  // namespace
}  // namespace fastflow::engine
