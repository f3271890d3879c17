// Takes images through a classifier's steps, on threads.
#pragma once

#include <vector>

#include "../team.h"
#include "step.h"

namespace fastflow::engine {

struct Call {
  Pixels pixels;       // of the first image
  Index image_stride;  // in bytes
  Index images;
  std::vector<float*> outputs;
  float* coarseness;  // [images][steps], zeros at first
  int threads;
  float* memory;  // `memory_floats(threads, images)` of it, starting on a cache line
};

class Network {
 public:
  struct Output {
    View view;
    Index size;
  };

  struct Layout {
    Index early;  // the steps that take images one at a time, so that their maps stay in cache
    int group;    // the most images that take the other steps together, and share their weights
    Index early_floats, image_floats;  // the memory of the first kind, and of each image's second
  };

  // The first step's `out` takes the pixels.
  Network(const Kernels&, std::vector<Step> steps, std::vector<Output> outputs, Layout);

  Index memory_floats(int threads, Index images) const;
  void run(const Call&) const;

  const std::vector<Step>& steps() const { return steps_; }
  const std::vector<Output>& outputs() const { return outputs_; }

 private:
  Index group_floats(Index images) const;
  void run_group(const Call&, Index first_image, Task) const;

  const Kernels& kernels_;
  std::vector<Step> steps_;
  std::vector<Output> outputs_;
  Layout layout_;
  Index scratch_ = 0;
  Team team_;
};

}  // namespace fastflow::engine
