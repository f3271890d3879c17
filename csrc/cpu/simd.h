// Vectors of the width that this file is compiled for. Arithmetic is the compiler's own; only the
// few operations that it has no syntax for name an instruction set.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "the kernels need AVX2, AVX-512 or NEON"
#endif

#include "kernel.h"

#define INLINE __attribute__((always_inline)) inline
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace fastflow {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kPanelVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanelVectors = 2;
#else
constexpr int kLanes = 4, kPanelVectors = 4;
#endif
constexpr int kPanel = kLanes * kPanelVectors;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = Word __attribute__((vector_size(4 * kLanes)));

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }

// The lanes of a vector that are not 0, moved to the front.
struct Selection {
  Ints lanes;
  int count;
};

#if !defined(__AVX512F__)
// For each mask of lanes, the Selection's indices.
struct SelectionTable {
  alignas(64) std::int32_t lanes[1 << kLanes][kLanes] = {};
  constexpr SelectionTable() {
    for (int mask = 0; mask < 1 << kLanes; ++mask) {
      for (int lane = 0, count = 0; lane < kLanes; ++lane) {
        if (mask >> lane & 1) lanes[mask][count++] = lane;
      }
    }
  }
  INLINE Selection operator[](int mask) const {
    return {load<Ints>(lanes[mask]), __builtin_popcount(mask)};
  }
};
constexpr SelectionTable kSelections;
#endif

// at_least(x, floor) keeps a NaN in x, so that an overflow cannot turn into an answer.
// add_pair_products(sum, a, b) adds the products of both int16 halves of each lane. It wraps: the
// int16s of a row that holds NaN are arbitrary, and only its step says so.
// add_neighbours(a, b) gives a0 + a1, a2 + a3, ... and then the same of b.
// zip_low and zip_high interleave the int16s of each 128 bits of two vectors.
#if defined(__AVX512F__)

INLINE Floats at_least(Floats x, Floats floor) { return _mm512_maskz_max_ps(-1, floor, x); }
INLINE Ints round_to_int(Floats x) { return Ints(_mm512_maskz_cvtps_epi32(-1, x)); }
INLINE Ints zip_low(Ints a, Ints b) { return Ints(_mm512_unpacklo_epi16(__m512i(a), __m512i(b))); }
INLINE Ints zip_high(Ints a, Ints b) { return Ints(_mm512_unpackhi_epi16(__m512i(a), __m512i(b))); }
INLINE Floats permute(Floats x, Ints lanes) {
  return _mm512_maskz_permutexvar_ps(-1, __m512i(lanes), x);
}
INLINE Floats add_neighbours(Floats a, Floats b) {
  const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, __m512i(even), b) +
         _mm512_permutex2var_ps(a, __m512i(even + 1), b);
}
INLINE void store_int16(void* to, Ints x) {
  store(to, _mm512_maskz_cvtepi32_epi16(-1, __m512i(x)));
}

INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  // GCC copies the sum to another register and back around the intrinsic.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return Ints(_mm512_add_epi32(__m512i(sum), _mm512_madd_epi16(__m512i(a), __m512i(b))));
#endif
}

INLINE Selection select_nonzero(Ints x) {
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __mmask16 mask = _mm512_test_epi32_mask(__m512i(x), __m512i(x));
  return {Ints(_mm512_maskz_compress_epi32(mask, __m512i(lanes))), __builtin_popcount(mask)};
}

#elif defined(__AVX2__)

INLINE Floats at_least(Floats x, Floats floor) { return _mm256_max_ps(floor, x); }
INLINE Ints round_to_int(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }
INLINE Ints zip_low(Ints a, Ints b) { return Ints(_mm256_unpacklo_epi16(__m256i(a), __m256i(b))); }
INLINE Ints zip_high(Ints a, Ints b) { return Ints(_mm256_unpackhi_epi16(__m256i(a), __m256i(b))); }
INLINE Floats permute(Floats x, Ints lanes) { return _mm256_permutevar8x32_ps(x, __m256i(lanes)); }
INLINE Floats add_neighbours(Floats a, Floats b) {
  return Floats(_mm256_permute4x64_pd(__m256d(_mm256_hadd_ps(a, b)), 0xd8));
}
INLINE void store_int16(void* to, Ints x) {
  const __m128i high = _mm256_extracti128_si256(__m256i(x), 1);
  store(to, _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), high));
}
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  return Ints(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(a), __m256i(b))));
}
INLINE Selection select_nonzero(Ints x) { return kSelections[_mm256_movemask_ps(Floats(x != 0))]; }

#else

INLINE Floats at_least(Floats x, Floats floor) { return vmaxq_f32(x, floor); }
INLINE Ints round_to_int(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Ints zip_low(Ints a, Ints b) { return Ints(vzip1q_s16(int16x8_t(a), int16x8_t(b))); }
INLINE Ints zip_high(Ints a, Ints b) { return Ints(vzip2q_s16(int16x8_t(a), int16x8_t(b))); }
INLINE Floats permute(Floats x, Ints lanes) {
  return Floats(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(lanes * 0x04040404 + 0x03020100)));
}
INLINE Floats add_neighbours(Floats a, Floats b) { return vpaddq_f32(a, b); }
INLINE void store_int16(void* to, Ints x) { store(to, vmovn_s32(x)); }
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  const Ints pairs = vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
  return Ints(Words(sum) + Words(pairs));
}
INLINE Selection select_nonzero(Ints x) {
  return kSelections[vaddvq_s32((x != 0) & Ints{1, 2, 4, 8})];
}

#endif

INLINE Floats relu(Floats x) { return at_least(x, Floats{}); }

INLINE float sum_lanes(Floats x) {
  using Four = float __attribute__((vector_size(16)));
  union {
    Floats whole;
    Four quarters[kLanes / 4];
  } view = {x};
  Four sum = view.quarters[0];
  UNROLL for (int i = 1; i < kLanes / 4; ++i) sum += view.quarters[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// e^x for x <= 0, to about one unit in the last place: 2^n times a Taylor series in x - n ln 2.
INLINE Floats exp_negative(Floats x) {
  const Floats floor = splat(-80.0f);  // below it the result is 0, never a slow denormal
  const Floats clipped = at_least(x, floor);
  const Ints n = round_to_int(clipped * 1.44269504f);
  const Floats whole = __builtin_convertvector(n, Floats);
  const Floats r = (clipped - whole * 0.693359375f) + whole * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (const float term : terms) series = series * r + term;
  return x < floor ? Floats{} : series * Floats((Words(n) + 127) << 23);
}

}  // namespace
}  // namespace fastflow
