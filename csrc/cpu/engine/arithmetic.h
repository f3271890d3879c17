// The three ways to multiply, and how floats become their operands. Each row on the left and each
// column on the right has a scale of its own, so that no image's answer depends on another's.
#pragma once

#include "vectors.h"

namespace fastflow::engine {
namespace {

// Rows on the left of a product. A value is its integer times the row's step, plus the row's floor.
struct Rows {
  Word* words;
  Index stride;
  float *steps, *floors;

  INLINE Rows from(Index row) const {
    return {words + row * stride, stride, steps + row, floors + row};
  }
};

struct Float32 {
  using Sum = Floats;
  static constexpr int kPerWord = 1;
  INLINE static Sum multiply_add(Sum sum, Ints a, Ints b) { return sum + Floats(a) * Floats(b); }
  INLINE static Floats value(Sum sum, const Rows&, int, Floats, Floats, Floats bias) {
    return sum + bias;
  }
};

// Rows and columns are scaled to the length kFixedNorm, which keeps every sum inside an int32.
struct Int16 {
  using Sum = Ints;
  static constexpr int kPerWord = 2;
  INLINE static Sum multiply_add(Sum sum, Ints a, Ints b) { return add_pair_products(sum, a, b); }
  INLINE static Floats value(Sum sum, const Rows& rows, int row, Floats steps, Floats,
                             Floats bias) {
    return __builtin_convertvector(sum, Floats) * steps * rows.steps[row] + bias;
  }

  struct Extent {
    Floats squares = splat(1e-34f);
    INLINE void add(Floats x) { squares += x * x; }
    // Infinite or NaN if any value is, and then so is all that comes from it.
    INLINE Floats column_steps() const { return square_root(squares) * (1 / kFixedNorm); }
  };
  INLINE static void scales(const Extent* rows, Floats& steps, Floats& floors) {
    const auto add = [](Floats a, Floats b) INLINE_LAMBDA { return a + b; };
    steps = Extent{combine_each(&rows->squares, add)}.column_steps(), floors = Floats{};
  }
  INLINE static Ints narrow(const Ints* x) {
#if defined(__AVX512F__)
    const __m512i order = _mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0);
    return Ints(_mm512_maskz_permutexvar_epi64(-1, order,
                                               _mm512_packs_epi32(__m512i(x[0]), __m512i(x[1]))));
#else
    return Ints(_mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])), 0xd8));
#endif
  }
};

#if defined(__AVX512VNNI__)
// A row's range becomes 0 to 255, and a column's −127 to 127.
struct Int8 {
  using Sum = Ints;
  static constexpr int kPerWord = 4;
  INLINE static Sum multiply_add(Sum sum, Ints a, Ints b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
  INLINE static Floats value(Sum sum, const Rows& rows, int row, Floats steps, Floats sums,
                             Floats bias) {
    return Int16::value(sum, rows, row, steps, sums, sums * rows.floors[row] + bias);
  }

  struct Extent {
    Floats low{}, high = splat(1e-30f), spoilt{};
    INLINE void add(Floats x) { low = at_most(low, x), high = at_least(high, x), spoilt += x * 0; }
    INLINE Floats column_steps() const { return at_least(high + spoilt, -low) * (1.0f / 127); }
  };
  INLINE static void scales(const Extent* rows, Floats& steps, Floats& floors) {
    Floats lows[kLanes], highs[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      // A NaN would be lost among the lanes, which an infinity is not.
      lows[i] = rows[i].low, highs[i] = rows[i].spoilt == 0 ? rows[i].high : splat(kInfinity);
    }
    floors = combine_each(lows, [](Floats a, Floats b) INLINE_LAMBDA { return at_most(a, b); });
    steps = combine_each(highs, [](Floats a, Floats b) INLINE_LAMBDA { return at_least(a, b); });
    steps = (steps - floors) * (1.0f / 255);
  }
  INLINE static Ints narrow(const Ints* x) {
    const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32(__m512i(x[0]), __m512i(x[1])),
                                              _mm512_packs_epi32(__m512i(x[2]), __m512i(x[3])));
    return Ints(permute(Floats(bytes), order));
  }
};
#else
using Int8 = Int16;  // Without VNNI, 8 bits are no faster than 16 unless their sums may saturate.
#endif

template <class Body>
INLINE void with_math(Math math, Body body) {
  if (math == Math::kFloat32) return body(Float32{});
  math == Math::kInt16 ? body(Int16{}) : body(Int8{});
}

template <class M>
INLINE Index words_of(Index depth) {
  return divide_up(depth, M::kPerWord);
}

// Room for `count` rows at `memory`, which it moves on. An odd number of vectors in a row spreads
// the rows over the sets of L1.
template <class M>
INLINE Rows take_rows(float*& memory, Index count, Index depth) {
  const Index stride = (divide_up(words_of<M>(depth), kLanes) | 1) * kLanes;
  const Index scales = round_up(count, kLanes) + kLanes;
  float* start = memory;
  memory += 2 * scales + count * stride;
  return {reinterpret_cast<Word*>(start + 2 * scales), stride, start, start + scales};
}

// A row takes `Vectors` vectors, or any number for 0.
template <class M, int Vectors>
void encode_rows(const float* from, Index stride, Index count, Index depth, const Rows to,
                 Index spacing) {
  const Index vectors = Vectors ? Vectors : divide_up(depth, kLanes), last = (vectors - 1) * kLanes;
  for (Index first = 0; first < count; first += kLanes) {
    const Index rows = least(kLanes, count - first);
    typename M::Extent extents[kLanes];
    // Four rows at once, or each sum would wait for the one before it.
    for (Index i = 0; i < rows; i += 4) {
      const float* row[4];
      UNROLL for (int j = 0; j < 4; ++j) row[j] = from + (first + least(i + j, rows - 1)) * stride;
      typename M::Extent own[4];
      for (Index k = 0; k < last; k += kLanes) {
        UNROLL for (int j = 0; j < 4; ++j) own[j].add(load(row[j] + k));
      }
      UNROLL for (int j = 0; j < 4; ++j) own[j].add(load_some(row[j] + last, depth - last));
      UNROLL for (int j = 0; j < 4; ++j) extents[i + j] = own[j];
    }
    Floats steps, floors;
    M::scales(extents, steps, floors);
    const Floats factors = 1 / steps, shifts = -floors * factors;
    if (spacing == 1) store(to.steps + first, steps), store(to.floors + first, floors);
    for (Index i = 0; i < rows; ++i) {
      const float* row = from + (first + i) * stride;
      const Rows own = to.from((first + i) * spacing);
      const Floats factor = splat(factors[i]),
                   shift = M::kPerWord == 4 ? splat(shifts[i]) : Floats{};
      if (spacing > 1) *own.steps = steps[i];
      if (spacing > 1 && M::kPerWord == 4) *own.floors = floors[i];
      // What lies past the depth meets zeros on the right.
      const auto word = [&](Index v, Index some) INLINE_LAMBDA {
        Ints x[M::kPerWord];
        UNROLL for (int j = 0; j < M::kPerWord; ++j) {
          x[j] = j < some ? round_to_int(load(row + (v + j) * kLanes) * factor + shift) : Ints{};
        }
        store(own.words + v / M::kPerWord * kLanes, M::narrow(x));
      };
      Index v = 0;
      for (; v + M::kPerWord <= vectors; v += M::kPerWord) word(v, M::kPerWord);
      if (v < vectors) word(v, vectors - v);
    }
  }
}

// Rows of floats as operands. Row i goes to row i * spacing of `to`.
template <class M>
void encode(const float* from, Index stride, Index count, Index depth, const Rows& to,
            Index spacing = 1) {
  constexpr int kUnrolled = 10;  // beyond it, the loops' own cost no longer shows
  if (depth > kUnrolled * kLanes) return encode_rows<M, 0>(from, stride, count, depth, to, spacing);
  with_fixed<kUnrolled>(divide_up(depth, kLanes), [&](auto vectors) {
    encode_rows<M, vectors.value>(from, stride, count, depth, to, spacing);
  });
}

INLINE Floats add_steps(Floats sum, const float* steps, Index count) {
  for_vectors(count, [&](Index i, Index some) INLINE_LAMBDA { sum += load_some(steps + i, some); });
  return sum;
}

// Adds to an image's coarseness. Other threads may be doing the same.
INLINE void note_steps(const Task& task, Index image, Floats sum) {
  float* place = task.coarseness + (task.first + image) * task.coarseness_stride;
  const float total = sum_lanes(sum);
#pragma omp atomic
  *place += total;
}

// Rows of floats as they are, or else encoded in `room`.
template <class M>
INLINE Rows operands(const float* from, Index stride, Index count, Index depth, const Rows& room) {
  if constexpr (M::kPerWord == 1) {
    return {reinterpret_cast<Word*>(const_cast<float*>(from)), stride, room.steps, room.floors};
  } else {
    encode<M>(from, stride, count, depth, room);
    return room;
  }
}

template <class M>
INLINE Index packed_words(Index depth, Index columns) {
  return round_up(columns, kLanes) * (words_of<M>(depth) + 2);
}

template <class M>
void pack(const float* matrix, Index row_stride, Index column_stride, Index depth, Index columns,
          Word* to, float* scratch) {
  const Index words = words_of<M>(depth), padded = round_up(columns, kLanes);
  for (Index column = 0; column < columns; column += kLanes) {
    const Index panel = column / kPanel * kPanel, width = least(kPanel, padded - panel);
    Word* own = to + panel * words + (column - panel);
    const auto row = [&](Index k) INLINE_LAMBDA {
      const float* from = matrix + k * row_stride + column * column_stride;
      return load_strided(from, column_stride, columns - column);
    };
    Floats steps{}, sums{};
    if constexpr (M::kPerWord == 1) {
      for (Index k = 0; k < depth; ++k) store(own + k * width, row(k));
    } else {
      typename M::Extent extent;
      for (Index k = 0; k < depth; ++k) {
        const Floats x = row(k);
        store(scratch + k * kLanes, x);
        extent.add(x);
      }
      steps = extent.column_steps();
      const Floats factors = 1 / steps;
      constexpr int kBits = 32 / M::kPerWord;
      Ints total{};
      for (Index word = 0; word < words; ++word) {
        Words joined{};
        UNROLL for (int j = 0; j < M::kPerWord; ++j) {
          const Index k = word * M::kPerWord + j;
          const Ints x = k < depth ? round_to_int(load(scratch + k * kLanes) * factors) : Ints{};
          joined |= (Words(x) & ((1u << kBits) - 1)) << j * kBits;
          total = Ints(Words(total) + Words(x));
        }
        store(own + word * width, joined);
      }
      // Of the rounded values, or a row's floor would magnify their error.
      sums = __builtin_convertvector(total, Floats) * steps;
    }
    store(to + padded * words + column, steps);
    store(to + padded * (words + 1) + column, sums);
  }
}

}  // namespace
}  // namespace fastflow::engine
