#include "sampler.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fastflow {

#if defined(__x86_64__)
extern const Kernels avx512vnni, avx512, avx2;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512vnni);
    found.push_back(&avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
  return found;
}
#else
extern const Kernels neon;

std::vector<const Kernels*> supported_kernels() { return {&neon}; }
#endif

namespace {

// Images whose gates are held at once: about 2 MB, which is still in cache when they are used.
constexpr int kBlockImages = 256;
// Images that share one pass over a panel of the gates' weights.
constexpr int kConditionImages = 66;
// From this many outputs on, a padded panel of int16s is less work than float32 dot products.
constexpr std::size_t kWideOutputs = 40;
// Where every image starts from the same states, their product with block 0 is made once. With a
// narrower state that costs no more than reading it back, and with more draws it leaves L2.
constexpr int kSharedState = 16, kSharedDraws = 256;
// What the anchor alone spends on one value at one evaluation, as multiplications of the UNet.
constexpr double kAnchorCost = 32;
// Multiplications on each thread, some 10 ms. A longer call gains even from a core that it shares.
constexpr double kShortCall = 2e9;

template <class T>
constexpr T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

// Draws that start in the same direction switch off nearly the same units, and a unit that is off
// in a whole group is skipped. The order changes no result.
void order_by_angle(const float* noise, int n, int state, int* order) {
  thread_local std::vector<std::pair<float, int>> keys;
  keys.resize(n);
  // Of many draws, the 30% nearest the origin are more like each other than like the rest of their
  // direction, and take a turn of their own. This is their squared radius.
  const float centre = n >= 8 * kGroupRows ? 0.71f : 0;
  for (int i = 0; i < n; ++i) {
    const float x = noise[std::int64_t(i) * state], y = noise[std::int64_t(i) * state + 1];
    const float turn = std::copysign(1 - x / (std::abs(x) + std::abs(y)), y);
    keys[i] = {std::isnan(turn) ? 0 : turn + (x * x + y * y < centre ? 4 : 0), i};
  }
  std::sort(keys.begin(), keys.end());
  for (int i = 0; i < n; ++i) order[i] = keys[i].second;
}

// The mean of one image's `values`. It is NaN if any of its draws is not finite.
void average(const float* values, const float* draws, int n, int state, double* sums, float* mean) {
  std::fill_n(sums, state, 0.0);
  for (std::int64_t row = 0; row < std::int64_t(n) * state; row += state) {
    for (int s = 0; s < state; ++s) sums[s] += values[row + s] + draws[row + s] * 0.0f;
  }
  for (int s = 0; s < state; ++s) mean[s] = float(sums[s] / n);
}

// Each thread's memory is taken beforehand: an exception cannot leave a parallel region.
std::vector<std::byte*> thread_memory(int threads, std::size_t bytes) {
  thread_local std::vector<Buffer> buffers;
  buffers.resize(std::max<std::size_t>(buffers.size(), threads));
  std::vector<std::byte*> memory(threads);
  for (int i = 0; i < threads; ++i) memory[i] = buffers[i].reserve<std::byte>(bytes);
  return memory;
}

}  // namespace

template <class From, class To>
const To* Sampler::keep(const From* values, std::size_t count) {
  To* copy = storage_.emplace_back().reserve<To>(count);
  std::copy_n(values, count, copy);
  return copy;
}

Matrix Sampler::pack(const float* weight, int outputs, int inputs, int words, bool half, Word* to) {
  const int lanes = kernels_.lanes, panel = kernels_.panel;
  std::vector<float> steps(outputs);
  for (int j = 0; j < outputs; ++j) {
    const float* row = weight + std::int64_t(j) * inputs;
    const auto at = [&](int k) { return k < inputs ? row[k] : 0.0f; };
    double squares = 1e-60;
    for (int k = 0; k < inputs; ++k) squares += double(row[k]) * row[k];
    const double step = std::sqrt(squares) / kFixedNorm;
    steps[j] = float(step);
    Word* start = to + std::int64_t(j / panel) * words * panel;
    if (half) {
      // A vector of int16s holds two of outputs, in the order that the zips undo.
      const int vector = j % panel / lanes, lane = j % lanes;
      const int place = vector / 2 * 2 * lanes + lane / 4 * 8 + vector % 2 * 4 + lane % 4;
      auto* column = reinterpret_cast<std::int16_t*>(start) + place;
      for (int k = 0; k < 2 * words; ++k)
        column[k * panel] = std::int16_t(std::lrint(at(k) / step));
    } else {
      float* column = reinterpret_cast<float*>(start) + j % panel;
      for (int k = 0; k < words; ++k) column[k * panel] = at(k);
    }
  }
  return {to, keep(steps.data(), outputs), words, outputs};
}

Sampler::Sampler(const Kernels& kernels, const Program& shape, const Arrays& arrays)
    : kernels_(kernels), program_(shape) {
  Program& p = program_;
  p.sizes = keep(shape.sizes, p.attributes);
  p.inverse_temperature = keep(arrays.inverse_temperature, p.state);
  p.table = keep(reinterpret_cast<const Evaluation*>(arrays.table), p.evaluations);
  p.keeps_prior = !p.unet && p.table[0].evidence == 0;
  if (p.unet) pack_unet(arrays);
}

void Sampler::pack_unet(const Arrays& arrays) {
  Program& p = program_;
  const std::size_t state = p.state, evaluations = p.evaluations;
  p.gate_bias = keep(arrays.gate_bias, kGates);
  std::vector<int> columns;
  std::vector<float> out_weight, out_bias;
  for (int a = 0, first = 0; a < p.attributes; first += p.sizes[a++]) {
    const auto relative = [&](const float* rows, int s, int width, int k) {
      return rows[s * width + k] - (p.anchored ? rows[first * width + k] : 0);
    };
    for (int s = first + p.anchored; s < first + p.sizes[a]; ++s) {
      columns.push_back(s);
      out_bias.push_back(relative(arrays.out_bias, s, 1, 0));
      for (int k = 0; k < 512; ++k) out_weight.push_back(relative(arrays.out_weight, s, 512, k));
    }
  }
  const bool wide = p.half && columns.size() >= kWideOutputs;
  const int multiple = wide ? kernels_.panel : 2;
  p.outputs = divide_up(int(columns.size()), multiple) * multiple;
  columns.resize(p.outputs, p.state);
  out_weight.resize(std::size_t(p.outputs) * kWidths[4]);
  out_bias.resize(p.outputs);
  p.out_columns = keep(columns.data(), columns.size());
  p.out_weight = keep(out_weight.data(), out_weight.size());
  p.out_bias = keep(out_bias.data(), out_bias.size());
  if (wide) {
    Word* words = storage_.emplace_back().reserve<Word>(out_weight.size() / 2);
    p.wide_out = pack(out_weight.data(), p.outputs, kWidths[4], kWidths[4] / 2, true, words);
  }
  p.scale = keep<double, float>(arrays.scale, evaluations * kUnits);
  p.shift = keep<double, float>(arrays.shift, evaluations * kUnits);

  // The matrices lie end to end in the order of their use, so that fetching ahead crosses from one
  // into the next. The gates' are last, and take the fetches past block 4.
  const int per_word = p.half ? 2 : 1;
  const int gate_words = divide_up(p.features, per_word * kPad) * kPad;
  std::size_t total = std::size_t(gate_words) * kGates + 2 * state * kWidths[0];
  for (int i = 0; i < 4; ++i) total += kWidths[i] / per_word * kWidths[i + 1];
  Word* next = storage_.emplace_back().reserve<Word>(total);
  const auto add = [&](const float* weight, int outputs, int inputs, int words, bool half) {
    const Matrix matrix = pack(weight, outputs, inputs, words, half, next);
    next += std::size_t(words) * outputs;
    return matrix;
  };
  p.from_prior = add(arrays.prior_weight, kWidths[0], p.state, p.state, false);
  p.from_state =
      add(arrays.state_weight, kWidths[0], p.state, divide_up(p.state, per_word), p.half);
  for (int i = 0; i < 4; ++i) {
    p.hidden[i] =
        add(arrays.hidden_weights[i], kWidths[i + 1], kWidths[i], kWidths[i] / per_word, p.half);
  }
  p.gate = add(arrays.gate_weight, kGates, p.features, gate_words, p.half);
}

double Sampler::multiplications(const Call& call) const {
  const Program& p = program_;
  const double anchor = kAnchorCost * p.state * call.n * p.evaluations;
  if (!p.unet) return call.images * (call.width + anchor);
  const auto fresh =
      std::count_if(p.table, p.table + p.evaluations, [](auto e) { return e.fresh; });
  double evaluation = double(p.state) * (kWidths[0] + kWidths[4]);
  for (int i = 0; i < 4; ++i) evaluation += kWidths[i] * kWidths[i + 1];
  return call.images * (double(p.features) * kGates + evaluation * call.n * fresh + anchor);
}

void Sampler::prepare_unet(const Call& call, std::size_t images, Job& job) const {
  const Program& p = program_;
  thread_local Buffer buffers[6];
  job.normalised = buffers[0].reserve<Word>(images * (p.gate.words + kPad));
  job.steps = buffers[1].reserve<float>(images);
  job.gates = buffers[2].reserve<float>(images * kGates);
  job.from_prior = buffers[3].reserve<float>(images * kWidths[0]);
  int* order = buffers[4].reserve<int>(call.n);
  job.order = order;
  if (call.shared_noise && p.prior_weight == 0 && call.images > 2 && p.state >= kSharedState &&
      call.n <= kSharedDraws) {
    job.from_noise = buffers[5].reserve<float>(std::size_t(call.n) * kWidths[0]);
  }
  if (call.shared_noise) {
    order_by_angle(call.noise, call.n, p.state, order);
  } else {
    std::iota(order, order + call.n, 0);
  }
}

void Sampler::run(const Call& call) const {
  const Program& p = program_;
  const std::size_t block = std::min<std::int64_t>(call.images, kBlockImages);
  const std::size_t values = std::size_t(call.n) * p.state;
  thread_local Buffer buffers[3];
  Job job = {};
  job.n = call.n;
  job.width = call.width;
  job.stop = &call.stop;
  job.noise_stride = call.shared_noise ? 0 : values;
  job.log_prior = buffers[0].reserve<float>(block * p.state);
  job.prior = buffers[1].reserve<float>(block * p.state);
  job.posterior = buffers[2].reserve<float>(p.anchored && !p.keeps_prior ? block * values : 0);
  if (p.unet) prepare_unet(call, block, job);
  const auto run = p.unet ? &Sampler::run_block : &Sampler::run_anchor_block;
  for (std::int64_t first = 0; first < call.images; first += kBlockImages) {
    if (__atomic_load_n(job.stop, __ATOMIC_RELAXED)) return;
    job.features = call.features + first * call.width;
    job.logits = call.logits + first * p.state;
    job.noise = call.noise + first * job.noise_stride;
    job.draws = call.draws + first * values;
    const int images = int(std::min<std::int64_t>(call.images - first, kBlockImages));
    (this->*run)(call, job, images, call.mean + first * p.state);
  }
}

// Calls body(thread) on each thread of a parallel region.
template <class Body>
void Sampler::in_parallel(const Call& call, Body body) const {
  if (multiplications(call) < kShortCall * call.threads) {
    return team_.run(call.threads, [&](int thread, int) { body(thread); });
  }
#pragma omp parallel num_threads(call.threads)
  body(omp_get_thread_num());
}

void Sampler::run_anchor_block(const Call& call, const Job& job, int images, float* mean) const {
  const Program& p = program_;
  // `keep_prior` makes the draws of a single step.
  const std::int64_t rows = p.keeps_prior && p.evaluations == 1 ? 0 : std::int64_t(images) * job.n;
  // A wide state is work enough in small tiles, which spread one image over more threads.
  const int tile = p.state < kTileRows ? kTileRows : kernels_.lanes;
  const auto memory = thread_memory(call.threads, 4 * (p.state + 1) * kTileRows * sizeof(float));

  in_parallel(call, [&](int thread) {
    float* scratch = reinterpret_cast<float*>(memory[thread]);
#pragma omp for schedule(static)
    for (int image = 0; image < images; ++image) kernels_.read_image(p, job, image, scratch);
#pragma omp for schedule(static)
    for (std::int64_t first = 0; first < rows; first += tile) {
      const int count = int(std::min<std::int64_t>(tile, rows - first));
      kernels_.solve_anchor(p, job, first, count, scratch);
    }
#pragma omp for schedule(static) nowait
    for (int image = 0; image < images; ++image) {
      const std::int64_t first = std::int64_t(image) * job.n * p.state;
      if (p.keeps_prior) {
        kernels_.keep_prior(p, job, image, scratch, mean + image * p.state);
      } else {
        average(job.posterior + first, job.draws + first, job.n, p.state,
                reinterpret_cast<double*>(scratch), mean + image * p.state);
      }
    }
  });
}

// The threads are OpenMP's, and so the same ones that torch has just used for the classifier.
void Sampler::run_block(const Call& call, const Job& job, int images, float* mean) const {
  const Program& p = program_;
  const int threads = call.threads;
  const int panels = (kGates + kWidths[0]) / kernels_.panel;
  const int image_runs = divide_up(images, kConditionImages);
  // Equal tiles, as many as keep every thread busy to the end, but none below one group.
  const std::int64_t rows = std::int64_t(images) * job.n;
  const std::int64_t rounds = divide_up<std::int64_t>(rows, std::int64_t(threads) * kTileRows);
  const std::int64_t tiles = std::min(rounds * threads, divide_up<std::int64_t>(rows, kGroupRows));

  const std::size_t floats = std::max(2 * p.gate.words, 8 * (p.state + 1) * kTileRows);
  const auto memory = thread_memory(threads, sizeof(Tile) + floats * sizeof(float));

  in_parallel(call, [&](int thread) {
    Tile& tile = *reinterpret_cast<Tile*>(memory[thread]);
    float* scratch = reinterpret_cast<float*>(&tile + 1);
#pragma omp for schedule(static)
    for (int image = 0; image < images; ++image) kernels_.read_image(p, job, image, scratch);
#pragma omp for schedule(static) nowait
    for (int first = 0; first < (job.from_noise ? job.n : 0); first += kTileRows) {
      kernels_.share(p, job, first, std::min(kTileRows, job.n - first), tile, scratch);
    }
#pragma omp for schedule(static, 1)
    for (int task = 0; task < image_runs * panels; ++task) {
      const int first = task / panels * kConditionImages;
      kernels_.condition(p, job, first, std::min(kConditionImages, images - first), task % panels);
    }
#pragma omp for schedule(dynamic)
    for (std::int64_t i = 0; i < tiles; ++i) {
      const std::int64_t first = rows * i / tiles, last = rows * (i + 1) / tiles;
      kernels_.solve(p, job, first, int(last - first), tile, scratch);
    }
#pragma omp for schedule(static) nowait
    for (int image = 0; image < images; ++image) {
      const std::int64_t first = std::int64_t(image) * job.n * p.state;
      average((p.anchored ? job.posterior : job.draws) + first, job.draws + first, job.n, p.state,
              reinterpret_cast<double*>(scratch), mean + image * p.state);
    }
  });
}

}  // namespace fastflow
