#include "network.h"

#include <xmmintrin.h>

#include <algorithm>
#include <atomic>

namespace fastflow::engine {
namespace {

constexpr Index kLineFloats = 16;

// Some processors take a hundred times longer over a denormal, and no answer depends on one.
class FlushDenormals {
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
};

// Whole rounds of images are dealt out, one group to a thread. All threads share those that remain.
Index dealt_images(int threads, Index images) { return images / threads * threads; }

}  // namespace

Network::Network(const Kernels& kernels, std::vector<Step> steps, std::vector<Output> outputs,
                 Layout layout)
    : kernels_(kernels), steps_(std::move(steps)), outputs_(std::move(outputs)), layout_(layout) {
  for (std::size_t i = 1; i < steps_.size(); ++i) {
    scratch_ = std::max(scratch_, kernels_.scratch_floats(steps_[i]));
  }
  scratch_ = (scratch_ / kLineFloats + 1) * kLineFloats;
}

Index Network::group_floats(Index images) const {
  const Index group = std::min<Index>(images, layout_.group);
  return layout_.early_floats + group * layout_.image_floats + kLineFloats;
}

Index Network::memory_floats(int threads, Index images) const {
  const Index apart = images < threads ? 0 : threads * group_floats(images / threads);
  return threads * scratch_ + std::max(apart, group_floats(images % threads));
}

void Network::run_group(const Call& call, Index first_image, Task task) const {
  const auto wait = [&] {
    if (task.threads > 1) {
#pragma omp barrier
    }
  };
  const auto run_steps = [&](Index first, Index last) {
    task.coarseness_stride = steps_.size();
    for (Index i = first; i < last; ++i, wait()) {
      task.coarseness = call.coarseness + first_image * task.coarseness_stride + i;
      kernels_.run(steps_[i], task);
    }
  };
  for (task.first = 0, task.images = 1; task.first < task.group; ++task.first) {
    Pixels pixels = call.pixels;
    pixels.data =
        static_cast<const char*>(pixels.data) + (first_image + task.first) * call.image_stride;
    kernels_.read(pixels, steps_[0], task);
    wait();
    run_steps(1, layout_.early);
  }
  task.first = 0, task.images = task.group;
  run_steps(layout_.early, steps_.size());
  for (std::size_t i = 0; i < outputs_.size() && task.thread == 0; ++i) {
    const auto& [view, size] = outputs_[i];
    for (Index image = 0; image < task.group; ++image) {
      const float* from = task.memory + view.offset + view.place * task.group + view.size * image;
      std::copy_n(from, size, call.outputs[i] + (first_image + image) * size);
    }
  }
  wait();
}

void Network::run(const Call& call) const {
  const Index dealt = dealt_images(call.threads, call.images);
  float* const memory = call.memory + call.threads * scratch_;
  std::atomic<Index> next = 0;
#pragma omp parallel num_threads(call.threads) if (dealt > 0 && call.threads > 1)
  {
    const FlushDenormals flush;
    const int thread = omp_get_thread_num();
    Task task = {};
    task.threads = 1;
    task.scratch = call.memory + thread * scratch_;
    task.memory = memory + thread * group_floats(dealt / call.threads);
    // Groups shrink towards the end, so that a thread that falls behind keeps no other waiting.
    for (Index first = next; first < dealt;) {
      const Index left = (dealt - first + call.threads - 1) / call.threads;
      const Index even = dealt / call.threads;
      task.group = int(std::min<Index>(dealt > call.threads * layout_.group ? left : even,
                                       std::min<Index>(layout_.group, dealt - first)));
      if (!next.compare_exchange_weak(first, first + task.group)) continue;
      run_group(call, first, task);
      first = next;
    }
  }
  if (dealt == call.images) return;
  team_.run(call.threads, [&](int thread, int threads) {
    const FlushDenormals flush;
    for (Index first = dealt; first < call.images; first += layout_.group) {
      const int group = int(std::min<Index>(layout_.group, call.images - first));
      run_group(call, first,
                {memory, group, 0, 0, thread, threads, call.memory + thread * scratch_, {}, 0});
    }
  });
}

}  // namespace fastflow::engine
