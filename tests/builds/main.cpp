// One call of the sampler, for emulated.py. With no argument it lists the instruction sets.

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "sampler.h"

using namespace fastflow;

// An array on standard input is its size in bytes and then those bytes.
template <class T = float>
const T* next() {
  std::int64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::abort();
  void* data = std::malloc(bytes);
  if (std::fread(data, bytes, 1, stdin) != 1) std::abort();
  return static_cast<const T*>(data);
}

void run(const Kernels& kernels) {
  const int* number = next<int>();
  Program p = {};
  p.half = *number++;
  p.anchored = *number++;
  for (int* field : {&p.features, &p.state, &p.attributes, &p.evaluations}) *field = *number++;
  p.sizes = next<int>();
  const float* start = next();
  p.noise_weight = start[0];
  p.prior_weight = start[1];

  Arrays a = {};
  for (const float*& weight : a.hidden_weights) weight = next();
  for (const float** array : {&a.inverse_temperature, &a.gate_weight, &a.gate_bias, &a.state_weight,
                              &a.prior_weight, &a.out_weight, &a.out_bias, &a.table}) {
    *array = next();
  }
  a.scale = next<double>();
  a.shift = next<double>();

  Call call = {};
  call.images = *number++;
  call.n = *number++;
  call.shared_noise = *number++;
  call.threads = *number++;
  for (const float** array : {&call.features, &call.logits, &call.noise}) *array = next();
  std::vector<float> out(call.images * (1 + call.n) * p.state);
  call.mean = out.data();
  call.draws = call.mean + call.images * p.state;
  Sampler(kernels, p, a).run(call);
  std::fwrite(out.data(), sizeof(float), out.size(), stdout);
}

int main(int count, char** arguments) {
  for (const Kernels* kernels : supported_kernels()) {
    if (count == 1) {
      std::puts(kernels->name);
    } else if (!std::strcmp(kernels->name, arguments[1])) {
      run(*kernels);
    }
  }
}
