#include "pairs.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "sampler.h"

namespace fastflow {
namespace {

// A slice of 2^10 images is 512 KB, which stays in L2, and one of 2^4 stays in L1.
constexpr int kBlockBits = 10, kStripBits = 4;
// With fewer pairs than this for each image, copying the slices costs more than it saves.
constexpr int kSharingPairs = 4;
// Scratch up to this size is kept for the next call, as fresh pages add a quarter to the time.
constexpr std::size_t kKeptBytes = 32 << 20;
constexpr int kMostLanes = 16;

// Calls body(first, size) for each run, on threads that take neighbouring runs.
template <class Body>
void for_runs(int threads, std::int64_t count, int run, Body body) {
#pragma omp parallel for num_threads(threads) schedule(guided) if (count > run)
  for (std::int64_t first = 0; first < count; first += run) {
    body(first, int(std::min<std::int64_t>(run, count - first)));
  }
}

// A counting sort, by the block of a pair's later image and then the strip of its earlier one.
// `places` says where each pair went.
void sort_pairs(const std::int64_t (*pairs)[2], int count, std::int64_t images, int threads,
                Couple* sorted, int* places) {
  const std::int64_t blocks = (images >> kBlockBits) + 1;
  int bits = kStripBits;  // strips are wider where the counts would outnumber the pairs
  while (blocks * (images >> bits) * threads > count) ++bits;
  const std::int64_t strips = (images >> bits) + 1, keys = blocks * strips;
  std::vector<int> counts(keys * threads);
  const auto pass = [&](auto put) {
#pragma omp parallel for num_threads(threads)
    for (std::int64_t part = 0; part < threads; ++part) {
      int* own = counts.data() + part * keys;
      const int shift = bits, end = int(count * (part + 1) / threads);
      for (int i = int(count * part / threads); i < end; ++i) {
        const int a = int(pairs[i][0]), b = int(pairs[i][1]);
        const int low = std::min(a, b), high = a + b - low;
        put(i, low, high, own[(high >> kBlockBits) * strips + (low >> shift)]++);
      }
    }
  };
  pass([](int, int, int, int) {});
  for (std::int64_t key = 0, next = 0; key < keys; ++key) {
    for (int part = 0; part < threads; ++part) {
      next += std::exchange(counts[part * keys + key], int(next));
    }
  }
  pass([=](int i, int low, int high, int place) {
    sorted[place][0] = low;
    sorted[place][1] = high;
    places[i] = place;
    __builtin_prefetch(sorted + std::min(place + 8, count), 1);  // this strip's next cache line
  });
}

}  // namespace

// Whole embeddings would come from L3 or from memory for every pair. So where pairs share images,
// they are sorted and take one slice of the columns at a time. Both ways add in the same order.
void PairScorer::cosines(const Embeddings& e, const std::int64_t (*pairs)[2], int count,
                         float* out) const {
  const auto divide = [&](const Couple* own, const float* sums, int size, float* to) {
    for (int i = 0; i < size; ++i) to[i] = sums[i] / (e.lengths[own[i][0]] * e.lengths[own[i][1]]);
  };
  if (count <= kSharingPairs * e.images || e.images * e.width <= kSlice << kBlockBits) {
    return for_runs(threads, count, kPairRun, [&](std::int64_t first, int size) {
      Couple own[kPairRun] = {};
      float sums[kPairRun] = {};
      for (int i = 0; i < size; ++i) std::copy_n(pairs[first + i], 2, own[i]);
      for (int i = 0; i < size; i += kMostLanes) {
        for (int k = 0; k < e.width; k += kSlice) {
          const int width = std::min(kSlice, e.width - k);
          kernels.add_dots(e.values + k, e.width, width, own + i, kMostLanes, sums + i);
        }
      }
      divide(own, sums, size, out + first);
    });
  }

  const auto round_up = [](int size) { return (size + kMostLanes - 1) / kMostLanes * kMostLanes; };
  const int padded = round_up(count);
  const std::size_t floats = e.images * round_up(std::min(kSlice, e.width));
  const std::size_t words = floats + std::size_t(4) * padded;
  thread_local Buffer kept;
  Buffer passing;
  float* slice = (words * sizeof(float) <= kKeptBytes ? kept : passing).reserve<float>(words);
  float* sums = slice + floats;
  int* places = reinterpret_cast<int*>(sums + padded);
  Couple* sorted = reinterpret_cast<Couple*>(places + padded);
  sort_pairs(pairs, count, e.images, threads, sorted, places);
  for (int i = count; i < padded; ++i) sorted[i][0] = sorted[i][1] = 0;
  for (int k = 0; k < e.width; k += kSlice) {
    // In place, a slice's rows would straddle cache lines, and compete for a few sets.
    const int width = std::min(kSlice, e.width - k), stride = round_up(width);
#pragma omp parallel for num_threads(threads)
    for (std::int64_t i = 0; i < e.images; ++i) {
      std::copy_n(e.values + i * e.width + k, width, slice + i * stride);
    }
    for_runs(threads, padded, kPairRun, [&](std::int64_t first, int size) {
      if (k == 0) std::fill_n(sums + first, size, 0.0f);
      kernels.add_dots(slice, stride, width, sorted + first, size, sums + first);
      if (k + width == e.width) divide(sorted + first, sums + first, size, sums + first);
    });
  }
#pragma omp parallel for num_threads(threads)
  for (int i = 0; i < count; ++i) out[i] = sums[places[i]];
}

void PairScorer::mark(const std::int64_t (*pairs)[2], int count, bool* used) const {
  for_runs(threads, count, kPairRun, [=](std::int64_t first, int size) {
    for (std::int64_t i = first; i < first + size; ++i) {
      for (const std::int64_t image : pairs[i]) {
        // Reading first keeps the threads from taking cache lines from each other.
        if (!__atomic_load_n(used + image, __ATOMIC_RELAXED)) {
          __atomic_store_n(used + image, true, __ATOMIC_RELAXED);
        }
      }
    }
  });
}

void PairScorer::nearest(const Embeddings& e, const float* centres, int count, int* out) const {
  const std::int64_t panel = kernels.panel, padded = (count + panel - 1) / panel * panel;
  Buffer buffer;
  float* values = buffer.reserve<float>(padded * (e.width + 1));
  float* halves = values + padded * e.width;
  for (std::int64_t j = 0; j < padded; ++j) {
    float* column = values + j / panel * panel * e.width + j % panel;
    double squares = j < count ? 0 : INFINITY;
    for (int k = 0; k < e.width; ++k) {
      const double value = column[k * panel] = j < count ? centres[j * e.width + k] : 0;
      squares += value * value;
    }
    halves[j] = float(squares / 2);
  }
  for_runs(threads, e.images, kImageRun, [&](std::int64_t first, int size) {
    kernels.nearest(e, {values, halves, count}, first, size, out);
  });
}

void PairScorer::beta(const BetaMap* maps, double edge, const float* cosines, const Couple* sides,
                      int count, double* out) const {
  for_runs(threads, count, kPairRun, [&](std::int64_t first, int size) {
    kernels.beta(maps, edge, cosines + first, sides + first, size, out + first);
  });
}

}  // namespace fastflow
