// Packs a program for one instruction set, and spreads each call over threads.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <vector>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include "kernel.h"
#include "team.h"

namespace fastflow {

// The builds that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// Memory on cache-line boundaries that only grows. Growing does not keep its contents.
class Buffer {
 public:
  template <class T>
  T* reserve(std::size_t count) {
    const std::size_t bytes = count * sizeof(T), lines = bytes / sizeof(Line) + 1;
    if (lines > lines_) {
      data_.reset(new Line[lines]);
      lines_ = lines;
    }
#if defined(__SANITIZE_ADDRESS__)
    // Or what is left from a larger call would hide an overrun.
    ASAN_POISON_MEMORY_REGION(data_.get(), lines_ * sizeof(Line));
    ASAN_UNPOISON_MEMORY_REGION(data_.get(), bytes);
#endif
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> data_;
  std::size_t lines_ = 0;
};

// Row-major arrays in the shapes of fastflow/head/program.py. They are copied. Without a UNet,
// only `inverse_temperature` and `table` are read.
struct Arrays {
  const float *inverse_temperature, *gate_weight, *gate_bias, *state_weight, *prior_weight;
  const float* hidden_weights[4];
  const float *out_weight, *out_bias, *table;
  const double *scale,
      *shift;  // these grow with the steps, so they are rounded only as they are copied
};

struct Call {
  const float *features, *logits, *noise;
  std::int64_t images;
  int n, width;  // the draws and the features of an image
  bool shared_noise;
  int threads;
  float *draws, *mean;
  bool stop;  // set it atomically, from another thread, to make `run` return early
};

class Sampler {
 public:
  // `shape` has its numbers and `sizes` set.
  Sampler(const Kernels& kernels, const Program& shape, const Arrays& arrays);

  const Program& program() const { return program_; }
  double multiplications(const Call& call) const;  // roughly
  void run(const Call& call) const;

 private:
  template <class From, class To = From>
  const To* keep(const From* values, std::size_t count);
  Matrix pack(const float* weight, int outputs, int inputs, int words, bool half, Word* to);
  void pack_unet(const Arrays& arrays);
  void prepare_unet(const Call& call, std::size_t images, Job& job) const;
  template <class Body>
  void in_parallel(const Call& call, Body body) const;
  void run_block(const Call& call, const Job& job, int images, float* mean) const;
  void run_anchor_block(const Call& call, const Job& job, int images, float* mean) const;

  const Kernels& kernels_;
  Program program_;
  std::vector<Buffer> storage_;
  Team team_;
};

}  // namespace fastflow
