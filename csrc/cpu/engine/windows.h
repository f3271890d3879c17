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

// The sums of kRun outputs along a line, for one vector of channels and one line of the window.
// `Across` and `Stride` are the window's along a line, or 0 for any. Bit i of `inside` says whether
// the input i pixels on from `from` is in the map.
template <int Across, int Stride>
INLINE void add_line(const Step& step, const float* from, Index pixel, Index left, unsigned inside,
                     const float* weights, Index spacing, Floats (&sums)[kRun]) {
  if constexpr (Across > 0) {
    Floats w[Across];
    UNROLL for (int j = 0; j < Across; ++j) w[j] = load(weights + j * spacing);
    _Pragma("GCC unroll 32") for (int at = 0; at < (kRun - 1) * Stride + Across; ++at) {
      if (__builtin_expect(inside >> at & 1, 1)) {
        Floats value = load(from);
        asm("" : "+v"(value));  // or GCC loads it again for each product
        UNROLL for (int r = 0; r < kRun; ++r) {
          const int j = at - r * Stride;
          if (j >= 0 && j < Across) sums[r] += value * w[j];
        }
      }
      from += pixel;
      asm("" : "+r"(from), "+r"(inside));  // or it keeps each address and bit on the stack
    }
  } else {
    for (Index j = 0; j < step.window[1]; ++j) {
      UNROLL for (int r = 0; r < kRun; ++r) {
        const Index at = r * step.stride[1] + j * step.dilation[1];
        if (left + at < 0 || left + at >= step.width) continue;
        sums[r] += load(from + at * pixel) * load(weights + j * spacing);
      }
    }
  }
}

// The weights are `y`. A vector of channels goes down a band of lines, whose inputs are then in L1.
template <int Across, int Stride>
__attribute__((noinline)) void depthwise(const Step& step, const Task& task) {
  constexpr Index kBand = 7;
  const Share own = share_lines(step, task);
  const Sink whole = sink_of(step, task);
  const Index channels = channels_of(step), columns = columns_of(step), lines = lines_of(step);
  const Index pixel = step.x.strides[kColumn], gap = step.dilation[0];
  const Index line_stride = gap * step.x.strides[kLine], spacing = step.y.strides[kColumn];
  const Index window_line = step.window[1] * spacing;
  for (Index first_line = own.rows.first; first_line < own.rows.last; first_line += kBand) {
    const Index band = least(kBand, own.rows.last - first_line);
    const float *inputs[kBand], *weights[kBand];
    Index taps[kBand];  // the lines of each window that are in the map
    for (Index i = 0; i < band; ++i) {
      const Index top = (first_line + i) % lines * step.stride[0] - step.padding[0];
      const Index above = divide_up(most(-top, 0), gap);
      taps[i] = least(step.window[0], divide_up(most(step.height - top, 0), gap)) - above;
      inputs[i] = address(step.x, task, (first_line + i) / lines) +
                  (top + above * gap) * step.x.strides[kLine];
      weights[i] = step.y.constant + above * window_line;
    }
    for (Index first = 0; first < columns; first += kRun) {
      const Index left = first * step.stride[1] - step.padding[1];
      const Index count = least(kRun, columns - first);
      const auto below = [](Index bit) { return (1u << most(0, least(bit, 31))) - 1; };
      const unsigned inside = below(step.width - left) & ~below(-left);
      const Sink sink = whole.at(first_line * columns + first, 0);
      for (Index k = own.columns.first; k < own.columns.last; k += kLanes) {
        const Floats bias = sink.bias_at(k);
        for (Index i = 0; i < band; ++i) {
          Floats sums[kRun];
          UNROLL for (Floats& sum : sums) sum = bias;
          const float *from = inputs[i] + left * pixel + k, *w = weights[i] + k;
          for (Index tap = 0; tap < taps[i]; ++tap, from += line_stride, w += window_line) {
            add_line<Across, Stride>(step, from, pixel, left, inside, w, spacing, sums);
          }
          const Index at = i * columns * channels + k;
          if (count == kRun) {
            sink.put(at, sums, channels - k);
            continue;
          }
          UNROLL for (int r = 0; r < kRun; ++r) {
            if (r < count) sink.put(at + r * channels, sums[r], channels - k);
          }
        }
      }
      for (Index i = 0; i < band; ++i) {
        sink.at(i * columns, own.columns.first).finish(count, own.columns.size());
      }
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
          UNROLL for (int v = 0; v < vectors.value; ++v) found[v] = splat(-kInfinity),
                                                         sums[v] = Floats{};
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
            const Floats result = !Largest             ? sums[v] * gain
                                  : sums[v] == sums[v] ? found[v]
                                                       : sums[v];
            store_some(out + k + v * kLanes, result, left - v * kLanes);
          }
        });
      }
    }
  }
}

}  // namespace
}  // namespace fastflow::engine
