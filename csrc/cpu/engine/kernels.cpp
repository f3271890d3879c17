// The classifier's kernels. This file is compiled once for each instruction set, which ISA names.

#include "rowwise.h"
#include "windows.h"
#include "winograd.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace fastflow::engine {
namespace {

// Runs a step that multiplies matrices, or with no task says how much scratch it takes.
Index multiply_step(const Step& step, const Task* task) {
  Index floats = 0;
  with_math(step.math, [&](auto math) {
    using M = decltype(math);
    floats = step.kind == Kind::kMatmul        ? matmul<M>(step, task)
             : step.kind == Kind::kConvolution ? convolve<M>(step, task)
             : step.tile == 4                  ? winograd<M, 4>(step, task)
                                               : winograd<M, 2>(step, task);
  });
  return floats;
}

Index scratch_floats(const Step& step) {
  if (step.kind <= Kind::kMatmul) return multiply_step(step, nullptr) + kLanes;
  return step.kind == Kind::kSoftmax ? channels_of(step) + kLanes : 0;
}

void run(const Step& step, const Task& task) {
  switch (step.kind) {
    case Kind::kDepthwise:
      return depthwise(step, task);
    case Kind::kMax:
      return pool<true>(step, task);
    case Kind::kMean:
      return pool<false>(step, task);
    case Kind::kMap:
      return map(step, task);
    case Kind::kNorm:
      return norm(step, task);
    case Kind::kSoftmax:
      return softmax(step, task);
    default:
      multiply_step(step, &task);
  }
}

Index packed_size(Math kind, int depth, int columns) {
  Index words = 0;
  with_math(kind, [&](auto math) { words = packed_words<decltype(math)>(depth, columns); });
  return words;
}

void pack_matrix(Math kind, const float* matrix, Index row_stride, Index column_stride, int depth,
                 int columns, Word* to, float* scratch) {
  with_math(kind, [&](auto math) {
    pack<decltype(math)>(matrix, row_stride, column_stride, depth, columns, to, scratch);
  });
}

}  // namespace

extern const Kernels ISA = {NAME_OF(ISA), packed_size, pack_matrix, scratch_floats, read, run};

}  // namespace fastflow::engine
