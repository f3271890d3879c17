// Two adjacent lanes share a row of the state: one has its even columns, and one its odd ones.
#pragma once

#include <job.cuh>
#include <tiles.cuh>

struct Range {
  u32 begin, end;
};

template <class Visit>
DEVICE void for_own_columns(Range range, Visit visit) {
#pragma unroll(PADDED > 8 ? 4 : 1)
  for (u32 c = range.begin + (range.begin + lane()) % 2; c < range.end; c += 2) visit(c);
}

// Calls visit(c, z(c) − max z, Σ exp(z − max z)) with the maximum and the sum taken over the
// attribute of c. A NaN or +inf in z makes the sum NaN. The whole warp must call it.
template <class Logit, class Visit>
DEVICE void softmax(const Job& job, Logit z, Visit visit) {
  for (Range range{0, 0}; range.begin < job.state; range.begin = range.end) {
    range.end = u32(job.columns[range.begin].end);
    float top = -3.4e38f, total = 0;
    for_own_columns(range, [&](u32 c) { top = fmaxf(top, z(c)); });
    top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
    for_own_columns(range, [&](u32 c) { total += expf(z(c) - top); });
    total += __shfl_xor_sync(ALL_LANES, total, 1);
    for_own_columns(range, [&](u32 c) { visit(c, z(c) - top, total); });
  }
}

// Calls visit(c, softmax(z)(c)).
template <class Logit, class Visit>
DEVICE void for_posterior(const Job& job, Logit z, Visit visit) {
  // The sum is between 1 and 128, where the fast division is as good as the exact one.
  softmax(job, z, [&](u32 c, float own, float total) { visit(c, __fdividef(expf(own), total)); });
}

// Calls visit(c, the log prior of c).
template <class Visit>
DEVICE void for_log_prior(const Job& job, u32 image, Visit visit) {
  const float* logits = job.logits + u64(image) * job.state;
  softmax(
      job, [&](u32 c) { return logits[c] * job.columns[c].inverse_temperature; },
      [&](u32 c, float z, float total) { visit(c, z - logf(total)); });
}
