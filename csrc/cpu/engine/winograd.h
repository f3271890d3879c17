// A 3 × 3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016). A tile of 4 × 4
// outputs takes 36 products where the plain form takes 144, and one of 2 × 2 takes 16 for 36.
#pragma once

#include "product.h"

namespace fastflow::engine {
namespace {

// The polynomials are evaluated at 0, ±1 and infinity for a tile of 2, and at 0, ±a, ±b and
// infinity for one of 4. These magnify rounding less than half as much as 1 and 2 would.
// fastflow/engines/native/packing.py transforms the weights for the same points.
constexpr float kA = 0.70710678f, kB = 1.41421356f, kAA = 0.5f, kBB = 2.0f;

INLINE void to_points(const Floats (&d)[4], Floats (&v)[4]) {
  v[0] = d[2] - d[0], v[1] = d[2] + d[1], v[2] = d[2] - d[1], v[3] = d[3] - d[1];
}

INLINE void to_points(const Floats (&d)[6], Floats (&v)[6]) {
  const Floats even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
  const Floats even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
  v[0] = d[0] + d[4] - (kAA + kBB) * d[2];
  v[1] = even_a + kA * odd_a, v[2] = even_a - kA * odd_a;
  v[3] = even_b + kB * odd_b, v[4] = even_b - kB * odd_b;
  v[5] = d[1] + d[5] - (kAA + kBB) * d[3];
}

INLINE void from_points(const Floats (&m)[4], Floats (&y)[2]) {
  y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
}

INLINE void from_points(const Floats (&m)[6], Floats (&y)[4]) {
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b;
  y[1] = kA * odd_a + kB * odd_b;
  y[2] = kAA * even_a + kBB * even_b;
  y[3] = m[5] + kA * kAA * odd_a + kB * kBB * odd_b;
}

struct Corner {
  Index image, line, column;  // of a tile's first output
};

template <int Tile>
INLINE Corner corner_of(const Step& step, Index tile) {
  const Index across = divide_up(columns_of(step), Tile), down = divide_up(lines_of(step), Tile);
  return {tile / across / down, tile / across % down * Tile, tile % across * Tile};
}

// One tile's input at each point, as rows that are `stride` apart.
template <int Tile>
void transform_input(const Step& step, const Task& task, Corner corner, const float* zeros,
                     float* to, Index stride) {
  constexpr int kSide = Tile + 2;
  const float* pixels[kSide][kSide];
  const float* x = address(step.x, task, corner.image);
  for (int i = 0; i < kSide; ++i) {
    for (int j = 0; j < kSide; ++j) {
      const Index y = corner.line + i - step.padding[0], at = corner.column + j - step.padding[1];
      const bool inside = y >= 0 && y < step.height && at >= 0 && at < step.width;
      pixels[i][j] = inside ? x + y * step.x.strides[kLine] + at * step.x.strides[kColumn] : zeros;
    }
  }
  for (Index k = 0, depth = step.depth; k < depth; k += kLanes) {
    Floats halfway[kSide][kSide], d[kSide], v[kSide];
    UNROLL for (int i = 0; i < kSide; ++i) {
      UNROLL for (int j = 0; j < kSide; ++j) d[j] = load(pixels[i][j] + k);
      to_points(d, halfway[i]);
    }
    UNROLL for (int j = 0; j < kSide; ++j) {
      UNROLL for (int i = 0; i < kSide; ++i) d[i] = halfway[i][j];
      to_points(d, v);
      UNROLL for (int i = 0; i < kSide; ++i) store(to + (i * kSide + j) * stride + k, v[i]);
    }
  }
}

// One tile's outputs in one panel, from its products, which are kPanel apart.
template <int Tile>
void transform_output(const Step& step, Corner corner, const float* products, Index channels,
                      const Sink& whole) {
  constexpr int kSide = Tile + 2;
  const Index width = columns_of(step), height = lines_of(step);
  const Sink sink = whole.at((corner.image * height + corner.line) * width + corner.column, 0);
  const Index lines = least(Tile, height - corner.line),
              columns = least(Tile, width - corner.column);
  for (Index k = 0; k < channels; k += kLanes) {
    Floats halfway[kSide][Tile], m[kSide], y[Tile];
    UNROLL for (int j = 0; j < kSide; ++j) {
      UNROLL for (int i = 0; i < kSide; ++i) m[i] = load(products + (i * kSide + j) * kPanel + k);
      from_points(m, halfway[j]);
    }
    const Floats bias = sink.bias_at(k);
    UNROLL for (int i = 0; i < Tile; ++i) {
      if (i >= lines) break;
      UNROLL for (int j = 0; j < kSide; ++j) m[j] = halfway[j][i];
      from_points(m, y);
      UNROLL for (int j = 0; j < Tile; ++j) {
        if (j < columns) sink.put((i * width + j) * sink.stride + k, y[j] + bias, channels - k);
      }
    }
  }
  for (Index i = 0; i < lines; ++i) sink.at(i * width, 0).finish(columns, channels);
}

// With no task, it only returns how much scratch it takes.
template <class M, int Tile>
Index winograd(const Step& step, const Task* task) {
  constexpr Index kPoints = (Tile + 2) * (Tile + 2), kProducts = kPoints * kPanel + kLanes;
  const Index depth = step.depth, columns = channels_of(step);
  const Index matrix = packed_words<M>(depth, columns);
  // The tiles that share each pass over the weights: more, if those do not stay in L2.
  const Index block = kPoints * matrix <= 1 << 17 ? 12 : Tile == 4 ? 30 : 66;
  float *const start = task ? task->scratch : nullptr, *scratch = start;
  const Rows floats = take_rows<Float32>(scratch, kPoints + 1, depth);
  const Index spacing = block + 1;  // odd, for the sets of L1
  const Rows points = take_rows<M>(scratch, kPoints * spacing, depth);
  float* products = scratch;
  if (!task) return scratch + block * kProducts - start;

  float* zeros = reinterpret_cast<float*>(floats.from(kPoints).words);
  for (Index k = 0; k < depth; k += kLanes) store(zeros + k, Floats{});
  const Index tiles = divide_up(lines_of(step), Tile) * divide_up(columns_of(step), Tile);
  const Share own = share(*task, task->images * tiles, divide_up(columns, kPanel), 12, 0.3f);
  const bool notes = M::kPerWord > 1 && own.columns.first == 0;  // once for each row
  const Sink sink = sink_of(step, *task);
  for (Index b = 0, blocks = divide_up(own.rows.size(), block); b < blocks; ++b) {
    const Range some = own.rows.part(b, blocks);
    Corner corners[66];
    for (Index i = 0; i < some.size(); ++i) {
      corners[i] = corner_of<Tile>(step, some.first + i);
      const Rows to = M::kPerWord == 1 ? points.from(i) : floats;
      float* values = reinterpret_cast<float*>(to.words);
      const Index stride = to.stride * (M::kPerWord == 1 ? spacing : 1);
      transform_input<Tile>(step, *task, corners[i], zeros, values, stride);
      if constexpr (M::kPerWord > 1) {
        encode<M>(values, stride, kPoints, depth, points.from(i), spacing);
      }
    }
    for (Index i = 0, end; notes && i < some.size(); i = end) {
      end = least(some.size(), (corners[i].image + 1) * tiles - some.first);
      Floats sum{};
      for (Index point = 0; point < kPoints; ++point) {
        sum = add_steps(sum, points.steps + point * spacing + i, end - i);
      }
      note_steps(*task, corners[i].image, sum);
    }
    for (Index panel = own.columns.first; panel < own.columns.last; ++panel) {
      const Index column = panel * kPanel, words = words_of<M>(depth);
      for (Index point = 0; point < kPoints; ++point) {
        const Word* weights = step.weights + point * matrix;
        const Word* next = point + 1 < kPoints ? weights + matrix + column * words
                                               : step.weights + (column + kPanel) * words;
        // `multiply` moves on by the panel's first column.
        const Sink into = {products + point * kPanel - column, kProducts, nullptr, nullptr,
                           nullptr};
        multiply<M>(points.from(point * spacing), some.size(), {weights, int(depth), int(columns)},
                    {panel, panel + 1}, into, next);
      }
      for (Index i = 0; i < some.size(); ++i) {
        transform_output<Tile>(step, corners[i], products + i * kProducts,
                               least(kPanel, columns - column), sink.at(0, column));
      }
    }
  }
  return 0;
}

}  // namespace
}  // namespace fastflow::engine
