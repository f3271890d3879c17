// Products of matrices: convolutions and linear layers, and those of two activations.
#pragma once

#include "activations.h"
#include "arithmetic.h"

namespace fastflow::engine {
namespace {

// Up to this many words, a product is over before a line that it asks for would come.
constexpr Index kShortDepth = 24;

struct Panel {
  const Word* data;
  const float *steps, *sums;
  Index words, columns;
};

// A few rows times one panel, with every sum in a register. Meanwhile it fetches a cache line from
// `ahead` for each word.
template <class M, int R, int V>
__attribute__((noinline)) void multiply_group(const Rows& rows, const Panel& panel,
                                              const Sink& given, const Word* ahead) {
  typename M::Sum sums[R][V];
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v) sums[r][v] =
      typename M::Sum{};
  // Large maps lie in L3, and the products hide the wait for them.
  const float* residual = given.before ? given.before : given.after;
  const auto fetch = [&](const float* map) INLINE_LAMBDA {
    UNROLL for (int r = 0; r < R; ++r, map += given.stride) {
      UNROLL for (int at = 0; at < V * kLanes; at += 16) __builtin_prefetch(map + at);
    }
  };
  if (panel.words > kShortDepth) {
    fetch(given.out);
    if (residual && residual != given.out) fetch(residual);
  }
  const Word *left = rows.words, *right = panel.data;
  const Index stride = rows.stride;
  for (const Word* end = left + panel.words; left < end; ++left, right += V * kLanes) {
    Ints columns[V];
    UNROLL for (int v = 0; v < V; ++v) columns[v] = load<Ints>(right + v * kLanes);
    __builtin_prefetch(ahead, 0, 2);
    ahead += 16;
    UNROLL for (int r = 0; r < R; ++r) {
      const Ints word = Ints(left[r * stride] + Words{});
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = M::multiply_add(sums[r][v], word, columns[v]);
    }
  }
  const Sink sink = given;
  const Rows own = rows;
  const Index last = panel.columns - (V - 1) * kLanes;
  UNROLL for (int v = 0; v < V; ++v) {
    const Floats steps = load(panel.steps + v * kLanes), total = load(panel.sums + v * kLanes);
    const Floats bias = sink.bias_at(v * kLanes);
    Floats x[R];
    UNROLL for (int r = 0; r < R; ++r) x[r] = M::value(sums[r][v], own, r, steps, total, bias);
    sink.put(v * kLanes, x, v < V - 1 ? kLanes : last);
  }
}

// `count` rows times some panels. `next` is the panel that the caller will use after these.
template <class M>
void multiply(const Rows& rows, Index count, const Packed& right, Range panels, const Sink& sink,
              const Word* next = nullptr) {
  const Index words = words_of<M>(right.depth), padded = round_up(right.columns, kLanes);
  const float* steps = reinterpret_cast<const float*>(right.data + padded * words);
  const Index groups = divide_up(count, kGroupRows), small = count / groups;
  const Index larger = count - small * groups;
  for (Index index = panels.first; index < panels.last; ++index) {
    const Index column = index * kPanel;
    const Panel panel = {right.data + column * words, steps + column, steps + padded + column,
                         words, least(kPanel, right.columns - column)};
    const Word* coming = index + 1 < panels.last ? panel.data + kPanel * words : next;
    with_fixed<kPanelVectors>(divide_up(panel.columns, kLanes), [&](auto vectors) INLINE_LAMBDA {
      for (Index group = 0, first = 0; group < groups; ++group) {
        const Index size = small + (group < larger);
        const Sink own = sink.at(first, column);
        const Word* ahead =
            coming && group < kPanel / 16 ? coming + 16 * group * words : panel.data;
        with_fixed<kGroupRows>(size, [&](auto fixed) INLINE_LAMBDA {
          multiply_group<M, fixed.value, vectors.value>(rows.from(first), panel, own, ahead);
        });
        own.finish(size, panel.columns);
        first += size;
      }
    });
  }
}

// The rows that share each pass over the weights. Weights that stay in L2 need few, and then the
// output is written nearly in order. Larger ones take as many as fit in a quarter of L2.
template <class M>
INLINE Index block_rows(Index depth, Index columns) {
  constexpr Index kQuarter = 1 << 16;  // words
  const Index words = words_of<M>(depth);
  if (words * columns <= kQuarter) return 48;
  return most(48, least(288, kQuarter / words / 48 * 48));
}

INLINE Index depth_of(const Step& step) { return step.depth * step.window[0] * step.window[1]; }

// Whether `x` is already the matrix on the left, for all images.
INLINE bool is_matrix(const Step& step, const Task& task) {
  const Index line = step.width * step.x.strides[kColumn];
  return depth_of(step) == step.depth && !step.y.given && step.padding[0] + step.padding[1] == 0 &&
         step.stride[0] * step.stride[1] == 1 && step.height == lines_of(step) &&
         step.width == columns_of(step) && (step.height == 1 || step.x.strides[kLine] == line) &&
         (task.images == 1 || step.x.size == step.height * line);
}

INLINE void copy_runs(const float* from, Index from_stride, float* to, Index stride, Index count,
                      Index size) {
  const auto copy = [&](Index vectors) INLINE_LAMBDA {
    for (Index i = 0; i < count; ++i, from += from_stride, to += stride) {
      for (Index k = 0; k < vectors * kLanes; k += kLanes) store(to + k, load(from + k));
    }
  };
  // A stem's runs are so short that their loop would take longer than they do.
  size <= kLanes ? copy(1) : size <= 2 * kLanes ? copy(2) : copy(divide_up(size, kLanes));
}

// Each output pixel's window as a row, times the gate `y` if there is one. It writes up to a vector
// past each.
inline void gather(const Step& step, const Task& task, Range rows, float* to, Index stride) {
  const Index depth = step.depth, pixel = step.x.strides[kColumn], line = step.x.strides[kLine];
  const Index across = step.window[1], down = step.window[0];
  const Index gap = step.dilation[1], line_gap = step.dilation[0];
  const Index width = step.width, height = step.height;
  const bool joined = pixel == depth && gap == 1 && !step.y.given;
  for (Index row = rows.first; row < rows.last;) {
    const Index whole = row / columns_of(step), image = whole / lines_of(step);
    const float* x = address(step.x, task, image);
    const float* gate = step.y.given ? address(step.y, task, image) : nullptr;
    const Index top = whole % lines_of(step) * step.stride[0] - step.padding[0];
    Index left = row % columns_of(step) * step.stride[1] - step.padding[1];
    const bool between = top >= 0 && top + (down - 1) * line_gap < height;
    for (const Index end = least(rows.last, (whole + 1) * columns_of(step)); row < end;
         ++row, to += stride, left += step.stride[1]) {
      if (joined && between && left >= 0 && left + across <= width) {
        const Index count = least(end - row, (width - across - left) / step.stride[1] + 1);
        const Index run = across * depth, ahead = step.stride[1] * pixel;
        for (Index i = 0; i < down; ++i) {
          const float* from = x + (top + i * line_gap) * line + left * pixel;
          copy_runs(from, ahead, to + i * run, stride, count, run);
        }
        row += count - 1, to += (count - 1) * stride, left += (count - 1) * step.stride[1];
        continue;
      }
      float* part = to;
      for (Index y = top; y < top + down * line_gap; y += line_gap) {
        for (Index at = left; at < left + across * gap; at += gap, part += depth) {
          if (y < 0 || y >= height || at < 0 || at >= width) {
            for (Index k = 0; k < depth; k += kLanes) store(part + k, Floats{});
            continue;
          }
          const float* from = x + y * line + at * pixel;
          for (Index k = 0; k < depth; k += kLanes) {
            store(part + k, gate ? load(from + k) * load(gate + k) : load(from + k));
          }
        }
      }
    }
  }
}

// With no task, it only returns how much scratch it takes.
template <class M>
Index convolve(const Step& step, const Task* task) {
  const Index depth = depth_of(step), columns = channels_of(step);
  const Index block = block_rows<M>(depth, columns);
  float *const start = task ? task->scratch : nullptr, *scratch = start;
  const Rows windows = take_rows<Float32>(scratch, block, depth + kLanes);
  const Rows room = take_rows<M>(scratch, block, depth);
  if (!task) return scratch - start;

  const Packed right = {step.weights, int(depth), int(columns)};
  // Fetching a row's operand takes about as long as an eighth of a panel, and a panel's as 12 rows.
  const Share own =
      share(*task, count_of(step, *task, kChannel), divide_up(columns, kPanel), 12, 0.125f);
  const Sink sink = sink_of(step, *task);
  const bool notes = M::kPerWord > 1 && own.columns.first == 0;  // once for each row
  const bool direct = is_matrix(step, *task);
  float* gathered = reinterpret_cast<float*>(windows.words);
  for (Index i = 0, blocks = divide_up(own.rows.size(), block); i < blocks; ++i) {
    const Range rows = blocks > 4 ? Range{own.rows.first + i * block,
                                          least(own.rows.first + (i + 1) * block, own.rows.last)}
                                  : own.rows.part(i, blocks);
    Rows left = room;
    if (direct) {
      const Index stride = step.x.strides[kColumn];
      const float* x = address(step.x, *task, 0) + rows.first * stride;
      left = operands<M>(x, stride, rows.size(), depth, room);
    } else if constexpr (M::kPerWord == 1) {
      gather(step, *task, rows, gathered, windows.stride);
      left = windows;
    } else {
      for (Index row = rows.first; row < rows.last; row += kLanes) {
        const Range some = {row, least(row + kLanes, rows.last)};
        gather(step, *task, some, gathered, windows.stride);
        encode<M>(gathered, windows.stride, some.size(), depth, room.from(row - rows.first));
      }
    }
    const Index each = lines_of(step) * columns_of(step);
    for (Index row = rows.first, end; notes && row < rows.last; row = end) {
      end = least(rows.last, (row / each + 1) * each);
      note_steps(*task, row / each,
                 add_steps(Floats{}, room.steps + (row - rows.first), end - row));
    }
    multiply<M>(left, rows.size(), right, own.columns, sink.at(rows.first, 0));
  }
  return 0;
}

// out = x y, for each index of the leading axes.
template <class M>
Index matmul(const Step& step, const Task* task) {
  constexpr Index kBlock = 48;
  const Index depth = step.depth, columns = channels_of(step);
  float *const start = task ? task->scratch : nullptr, *scratch = start;
  const Rows room = take_rows<M>(scratch, kBlock, depth);
  Word* packed = reinterpret_cast<Word*>(scratch);
  scratch += packed_words<M>(depth, columns);
  if (!task) return scratch + depth * kLanes - start;

  const Share own = share(*task, count_of(step, *task, kColumn), columns_of(step), 0, 24);
  const Index each = count_of(step, *task, kColumn) / task->images;
  for (Index index = own.rows.first; index < own.rows.last; ++index) {
    const auto at = [&](const View& view) { return address(view, step, *task, kColumn, index); };
    const Index stride = step.x.strides[kColumn];
    pack<M>(at(step.y), step.y.strides[kColumn], step.y.strides[kChannel], depth, columns, packed,
            scratch);
    const Sink sink = {at(step.out), step.out.strides[kColumn], nullptr, nullptr, nullptr};
    for (Index i = 0, blocks = divide_up(own.columns.size(), kBlock); i < blocks; ++i) {
      const Range rows = own.columns.part(i, blocks);
      const Rows left =
          operands<M>(at(step.x) + rows.first * stride, stride, rows.size(), depth, room);
      if (M::kPerWord > 1)
        note_steps(*task, index / each, add_steps(Floats{}, room.steps, rows.size()));
      multiply<M>(left, rows.size(), {packed, int(depth), int(columns)},
                  {0, divide_up(columns, kPanel)}, sink.at(rows.first, 0));
    }
  }
  return 0;
}

}  // namespace
}  // namespace fastflow::engine
