// Steps that take each channel on its own through a window: depthwise convolutions and pools.
#pragma once

#include "activations.h"

namespace fastflow::engine {
namespace {

// Outputs along a line that share their loads. The sides of the usual maps are multiples of it.
constexpr int kRun = 7;

// A thread's lines of all images, and its channels. Lines come first, as they do in the products
// before and after, so that a thread mostly reads what it wrote.
INLINE Share share_lines(const Step& step, const Task& task) {
  const Index channels = channels_of(step);
  Share own = share(task, count_of(step, task, kColumn), divide_up(channels, kPanel), 0, 0.25f);
  own.columns = {own.columns.first * kPanel, least(own.columns.last * kPanel, channels)};
  return own;
}

// `Across` and `Stride` are the window's along a line, or 0 for any. The weights are `y`.
template <int Across, int Stride>
void depthwise(const Step& step, const Task& task) {
  const Share own = share_lines(step, task);
  const Sink whole = sink_of(step, task);
  const Index width = step.width, channels = channels_of(step), across = step.window[1];
  const Index pixel = step.x.strides[kColumn], gap = step.dilation[0], stride = step.stride[1];
  const Index line_stride = gap * step.x.strides[kLine], spacing = step.y.strides[kColumn];
  for (Index line = own.rows.first; line < own.rows.last; ++line) {
    const Index top = line % lines_of(step) * step.stride[0] - step.padding[0];
    const Range taps = {divide_up(most(-top, 0), gap),
                        least(step.window[0], divide_up(most(step.height - top, 0), gap))};
    const float* x = address(step.x, task, line / lines_of(step)) + top * step.x.strides[kLine];
    for (Index first = 0; first < columns_of(step); first += kRun) {
      const Index left = first * stride - step.padding[1], count = least(kRun, columns_of(step) - first);
      const Sink sink = whole.at(line * columns_of(step) + first, 0);
      for (Index k = own.columns.first; k < own.columns.last; k += kLanes) {
        Floats sums[kRun];
        UNROLL for (Floats& sum : sums) sum = sink.bias_at(k);
        for (Index i = taps.first; i < taps.last; ++i) {
          const float* from = x + i * line_stride + left * pixel + k;
          const float* weights = step.y.constant + i * across * spacing + k;
          if constexpr (Across > 0) {
            Floats w[Across];
            UNROLL for (int j = 0; j < Across; ++j) w[j] = load(weights + j * spacing);
            _Pragma("GCC unroll 32") for (int at = 0; at < (kRun - 1) * Stride + Across; ++at) {
              const bool inside = std::uint64_t(left + at) < std::uint64_t(width);
              if (__builtin_expect(inside, 1)) {
                const Floats value = load(from);
                UNROLL for (int r = 0; r < kRun; ++r) {
                  const int j = at - r * Stride;
                  if (j >= 0 && j < Across) sums[r] += value * w[j];
                }
              }
              from += pixel;
            }
          } else {
            for (Index j = 0; j < across; ++j) {
              UNROLL for (int r = 0; r < kRun; ++r) {
                const Index at = r * stride + j * step.dilation[1];
                if (left + at < 0 || left + at >= width) continue;
                sums[r] += load(from + at * pixel) * load(weights + j * spacing);
              }
            }
          }
        }
        UNROLL for (int r = 0; r < kRun; ++r) {
          if (r < count) sink.put(r * channels + k, sums[r], channels - k);
        }
      }
      sink.at(0, own.columns.first).finish(count, own.columns.size());
    }
  }
}

inline void depthwise(const Step& step, const Task& task) {
  const int across = step.window[1], stride = step.stride[1];
  if (step.dilation[1] > 1 || stride > 2 || (across != 3 && across != 5 && across != 7)) {
    return depthwise<0, 0>(step, task);
  }
  with_fixed<3>(across / 2, [&](auto half) {
    stride == 1 ? depthwise<2 * half.value + 1, 1>(step, task)
                : depthwise<2 * half.value + 1, 2>(step, task);
  });
}

// The largest in each window, or else its sum times that window's `gain`.
template <bool Largest>
void pool(const Step& step, const Task& task) {
  const Share own = share_lines(step, task);
  const Index pixel = step.x.strides[kColumn], line_stride = step.x.strides[kLine];
  const Index channels = channels_of(step), width = columns_of(step);
  for (Index line = own.rows.first; line < own.rows.last; ++line) {
    const Index y = line % lines_of(step);
    const float* x = address(step.x, task, line / lines_of(step));
    float* out = address(step.out, task, 0) + line * width * channels;
    const Range down = {step.bounds[2 * y], step.bounds[2 * y + 1]};
    for (Index column = 0; column < width; ++column, out += channels) {
      const int* bounds = step.bounds + 2 * (lines_of(step) + column);
      const Range across = {bounds[0], bounds[1]};
      const float gain = Largest ? 1 : step.gain[y * width + column];
      for (Index k = own.columns.first; k < own.columns.last; k += 4 * kLanes) {
        const Index left = own.columns.last - k;
        with_fixed<4>(divide_up(left, kLanes), [&](auto vectors) INLINE_LAMBDA {
          Floats found[vectors.value], sums[vectors.value];
          UNROLL for (int v = 0; v < vectors.value; ++v) found[v] = splat(-kInfinity), sums[v] = Floats{};
          for (Index i = down.first; i < down.last; ++i) {
            for (Index j = across.first; j < across.last; ++j) {
              UNROLL for (int v = 0; v < vectors.value; ++v) {
                const Floats value = load(x + i * line_stride + j * pixel + k + v * kLanes);
                if (Largest) found[v] = at_least(found[v], value);
                // For a maximum, this only keeps a NaN.
                sums[v] += Largest ? at_least(value, Floats{}) : value;
              }
            }
          }
          UNROLL for (int v = 0; v < vectors.value; ++v) {
            const Floats result = !Largest ? sums[v] * gain : sums[v] == sums[v] ? found[v] : sums[v];
            store_some(out + k + v * kLanes, result, left - v * kLanes);
          }
        });
      }
    }
  }
}

}  // namespace
}  // namespace fastflow::engine
