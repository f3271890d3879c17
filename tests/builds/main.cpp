// One call of the extension, for emulated.py. With no argument it lists the instruction sets.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "pairs.h"
#include "resize.h"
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
  p.unet = *number++;
  for (int* field : {&p.features, &p.state, &p.attributes, &p.evaluations}) *field = *number++;
  p.sizes = next<int>();
  const float* start = next();
  p.noise_weight = start[0];
  p.prior_weight = start[1];

  Arrays a = {};
  a.inverse_temperature = next();
  a.table = next();
  if (p.unet) {
    for (const float*& weight : a.hidden_weights) weight = next();
    for (const float** array : {&a.gate_weight, &a.gate_bias, &a.state_weight, &a.prior_weight,
                                &a.out_weight, &a.out_bias}) {
      *array = next();
    }
    a.scale = next<double>();
    a.shift = next<double>();
  }

  Call call = {};
  call.images = *number++;
  call.n = *number++;
  call.width = p.features;
  call.shared_noise = *number++;
  call.threads = *number++;
  for (const float** array : {&call.features, &call.logits, &call.noise}) *array = next();
  std::vector<float> out(call.images * (1 + call.n) * p.state);
  call.mean = out.data();
  call.draws = call.mean + call.images * p.state;
  Sampler(kernels, p, a).run(call);
  std::fwrite(out.data(), sizeof(float), out.size(), stdout);
}

template <class T, class Call>
void print(int count, Call call) {
  const auto out = std::make_unique<T[]>(count);
  call(out.get());
  std::fwrite(out.get(), sizeof(T), count, stdout);
}

// First come the shape of the first array, the lengths of the last and of the output, and threads.
void score(const Kernels& kernels, const std::string& method) {
  const int* number = next<int>();
  const int rows = number[0], width = number[1], last = number[2], count = number[3];
  const PairScorer scorer = {kernels, number[4]};
  if (method == "mark") {
    return print<bool>(count, [&](auto* out) { scorer.mark(next<std::int64_t[2]>(), rows, out); });
  }
  if (method == "beta") {
    const BetaMap* maps = next<BetaMap>();
    const double edge = *next<double>();
    const float* cosines = next();
    const Couple* sides = next<Couple>();
    return print<double>(count,
                         [&](auto* out) { scorer.beta(maps, edge, cosines, sides, count, out); });
  }
  const Embeddings e = {next(), next(), rows, width};
  if (method == "nearest") {
    return print<int>(count, [&](auto* out) { scorer.nearest(e, next(), last, out); });
  }
  print<float>(count, [&](auto* out) { scorer.cosines(e, next<std::int64_t[2]>(), count, out); });
}

void resize(const Kernels& kernels) {
  const int* number = next<int>();
  const auto* pixels = next<std::uint32_t>();
  const Filter x = {next<int>(), next<int>(), number[3], number[4]};
  const Filter y = {next<int>(), next<int>(), number[5], number[6]};
  print<std::uint8_t>(3 * y.outputs * x.outputs, [&](auto* out) {
    kernels.resize({pixels, number[0], number[1], bool(number[2]), x, y, out});
  });
}

int main(int count, char** arguments) {
  for (const Kernels* kernels : supported_kernels()) {
    if (count == 1) {
      std::puts(kernels->name);
    } else if (!std::strcmp(kernels->name, arguments[1])) {
      if (count == 2) {
        run(*kernels);
      } else {
        std::strcmp(arguments[2], "resize") ? score(*kernels, arguments[2]) : resize(*kernels);
      }
    }
  }
}
