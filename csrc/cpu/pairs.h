// Spreads FairCal's kernels over threads.
#pragma once

#include "kernel.h"

namespace fastflow {

struct PairScorer {
  const Kernels& kernels;
  int threads;

  void cosines(const Embeddings&, const std::int64_t (*pairs)[2], int count, float* out) const;
  void mark(const std::int64_t (*pairs)[2], int count, bool* used) const;
  // For each image, the nearest to its unit vector of [count][width] centres.
  void nearest(const Embeddings&, const float* centres, int count, int* out) const;
  void beta(const BetaMap* maps, double edge, const float* cosines, const Couple* sides, int count,
            double* out) const;
};

}  // namespace fastflow
