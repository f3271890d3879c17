// The Python boundary. It takes NumPy arrays, never torch, and checks their type, stride and shape.

#include <omp.h>
#include <pthread.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <cmath>
#include <future>
#include <numeric>
#include <string>

#include "pairs.h"
#include "resize.h"
#include "sampler.h"

namespace py = pybind11;
using namespace fastflow;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// Multiplications that one AVX2 core does in about half a second. A longer call listens for Ctrl-C.
constexpr double kLongCall = 2.5e10;
constexpr std::chrono::milliseconds kListenEvery(50);

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

template <class T = float>
const T* checked(py::handle given, const char* name, std::initializer_list<py::ssize_t> shape) {
  if (!Array<T>::check_(given)) {
    const std::string type = py::str(py::dtype::of<T>());
    throw py::type_error(std::string(name) + " must be a contiguous " + type + " array");
  }
  const auto array = py::reinterpret_borrow<py::array>(given);
  if (!std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim())) {
    throw py::value_error(std::string(name) + " has the wrong shape");
  }
  require(std::uintptr_t(array.data()) % alignof(T) == 0, "an array is not aligned");
  return static_cast<const T*>(array.data());
}

int length(const py::array& array, int axis = 0) {
  require(array.shape(axis) < 1 << 30, "an axis must be shorter than 2**30");
  return int(array.shape(axis));
}

const Kernels& kernels_for(const std::string& isa) {
  const auto builds = supported_kernels();
  const auto build =
      std::find_if(builds.begin(), builds.end(), [&](auto* k) { return k->name == isa; });
  require(build != builds.end(), "this processor cannot run that instruction set");
  return **build;
}

// With no `hidden` weights the program has no UNet, and takes features of any width.
std::unique_ptr<Sampler> make(const std::string& isa, bool half, bool anchored,
                              const std::vector<int>& sizes, std::array<float, 2> start,
                              const py::dict& arrays, const std::vector<py::array>& hidden) {
  const Kernels& kernels = kernels_for(isa);
  const std::int64_t state = std::accumulate(sizes.begin(), sizes.end(), std::int64_t(0));
  require(state > 0 && state < 1 << 20 && *std::min_element(sizes.begin(), sizes.end()) >= 2,
          "each attribute needs at least two classes, and the state under 2**20");
  const bool unet = !hidden.empty();
  require(unet ? hidden.size() == 4 : anchored,
          "a program needs four hidden weights, or none and an anchor");
  const py::ssize_t features = unet ? arrays["gate_weight"].cast<py::array>().shape(1) : 0;
  const py::ssize_t evaluations = arrays["table"].cast<py::array>().shape(0);
  require(features >= unet && features < 1 << 22 && evaluations > 0 && evaluations < INT_MAX,
          "a program needs 1 to 2**22 features and at least one evaluation");

  Program p = {};
  p.half = half;
  p.anchored = anchored;
  p.unet = unet;
  p.features = int(features);
  p.state = int(state);
  p.attributes = int(sizes.size());
  p.evaluations = int(evaluations);
  p.noise_weight = start[0];
  p.prior_weight = start[1];
  p.sizes = sizes.data();

  const auto get = [&](const char* name, std::initializer_list<py::ssize_t> shape) {
    return checked(arrays[name], name, shape);
  };
  Arrays a = {};
  a.inverse_temperature = get("inverse_temperature", {state});
  a.table = get("table", {evaluations, 7});
  const auto* table = reinterpret_cast<const Evaluation*>(a.table);
  require(std::all_of(table, table + (anchored ? 1 : evaluations), [](auto e) { return e.fresh; }),
          "only an anchored program can hold its net, and not at the first evaluation");
  if (!unet) return std::make_unique<Sampler>(kernels, p, a);
  a.gate_weight = get("gate_weight", {kGates, features});
  a.gate_bias = get("gate_bias", {kGates});
  a.state_weight = get("state_weight", {kWidths[0], state});
  a.prior_weight = get("prior_weight", {kWidths[0], state});
  for (int i = 0; i < 4; ++i) {
    a.hidden_weights[i] = checked(hidden[i], "a hidden weight", {kWidths[i + 1], kWidths[i]});
  }
  a.out_weight = get("out_weight", {state, kWidths[4]});
  a.out_bias = get("out_bias", {state});
  a.scale = checked<double>(arrays["scale"], "scale", {evaluations, kUnits});
  a.shift = checked<double>(arrays["shift"], "shift", {evaluations, kUnits});
  return std::make_unique<Sampler>(kernels, p, a);
}

// Python hears a signal only on its main thread, so that one waits while another does the work.
void run_listening(const Sampler& sampler, Call& call) {
  auto work = std::async(std::launch::async, [&] { sampler.run(call); });
  const auto finished = [&] {
    py::gil_scoped_release unlocked;
    return work.wait_for(kListenEvery) == std::future_status::ready;
  };
  while (!finished()) {
    if (PyErr_CheckSignals()) {
      __atomic_store_n(&call.stop, true, __ATOMIC_RELAXED);
      work.wait();
      throw py::error_already_set();
    }
  }
  work.get();
}

py::tuple run(const Sampler& sampler, const py::array& features, const py::array& logits,
              const py::array& noise, int threads) {
  const Program& p = sampler.program();
  require(features.ndim() == 2 && noise.ndim() >= 2, "features and noise need at least two axes");
  const py::ssize_t images = features.shape(0), n = noise.shape(noise.ndim() - 2);
  require(n > 0 && n < INT_MAX && threads > 0, "there must be at least one draw and one thread");
  Call call = {};
  call.width = p.unet ? p.features : length(features, 1);
  call.features = checked(features, "features", {images, call.width});
  call.logits = checked(logits, "logits", {images, p.state});
  call.shared_noise = noise.ndim() == 2;
  call.noise = call.shared_noise ? checked(noise, "noise", {n, p.state})
                                 : checked(noise, "noise", {images, n, p.state});
  Array<float> draws({images, n, py::ssize_t(p.state)}), mean({images, py::ssize_t(p.state)});
  call.images = images;
  call.n = int(n);
  call.threads = threads;
  call.draws = draws.mutable_data();
  call.mean = mean.mutable_data();
  if (sampler.multiplications(call) > kLongCall) {
    run_listening(sampler, call);
  } else {
    py::gil_scoped_release unlocked;
    sampler.run(call);
  }
  const auto finite = [](float value) { return std::isfinite(value); };
  return py::make_tuple(draws, mean, std::all_of(call.mean, call.mean + mean.size(), finite));
}

PairScorer make_scorer(const std::string& isa, int threads) {
  require(threads > 0, "there must be at least one thread");
  return {kernels_for(isa), threads};
}

// [count, 2] indices, each from 0 to below `limit`.
template <class T>
auto checked_couples(const py::array& given, const char* name, int count, T limit, int threads) {
  const T* values = checked<T>(given, name, {count, 2});
  std::make_unsigned_t<T> signs = 0;  // the top bit is set by an index below 0 or past the limit
#pragma omp parallel for num_threads(threads) reduction(| : signs) if (count > 1 << 14)
  for (int i = 0; i < 2 * count; ++i) signs |= values[i] | (limit - 1 - decltype(signs)(values[i]));
  if (T(signs) < 0) throw py::index_error(std::string(name) + " has an index out of range");
  return reinterpret_cast<const T(*)[2]>(values);
}

template <class T>
T* checked_out(py::array& out, int count) {
  checked<T>(out, "out", {count});
  return static_cast<T*>(out.mutable_data());
}

Embeddings checked_embeddings(const py::array& values, const py::array& lengths) {
  const int images = length(values), width = length(values, 1);
  require(width > 0, "the embeddings must have a width");
  return {checked(values, "values", {images, width}), checked(lengths, "lengths", {images}), images,
          width};
}

void cosines(const PairScorer& scorer, const py::array& values, const py::array& lengths,
             const py::array& pairs, py::array out) {
  const Embeddings e = checked_embeddings(values, lengths);
  const int count = length(pairs);
  const auto* rows = checked_couples(pairs, "pairs", count, e.images, scorer.threads);
  float* found = checked_out<float>(out, count);
  py::gil_scoped_release unlocked;
  scorer.cosines(e, rows, count, found);
}

void mark(const PairScorer& scorer, const py::array& pairs, py::array out) {
  const int count = length(pairs);
  const std::int64_t images = length(out);
  const auto* rows = checked_couples(pairs, "pairs", count, images, scorer.threads);
  scorer.mark(rows, count, checked_out<bool>(out, int(images)));
}

void nearest(const PairScorer& scorer, const py::array& values, const py::array& lengths,
             const py::array& centres, py::array out) {
  const Embeddings e = checked_embeddings(values, lengths);
  const int count = length(centres);
  require(count > 0, "there must be at least one centre");
  const float* points = checked(centres, "centres", {count, e.width});
  int* found = checked_out<int>(out, int(e.images));
  py::gil_scoped_release unlocked;
  scorer.nearest(e, points, count, found);
}

void beta(const PairScorer& scorer, const py::array& maps, double edge, const py::array& cosines,
          const py::array& sides, py::array out) {
  const int clusters = length(maps), count = length(cosines);
  const auto* table =
      reinterpret_cast<const BetaMap*>(checked<double>(maps, "maps", {clusters, 4}));
  const float* scores = checked(cosines, "cosines", {count});
  const auto* couples = checked_couples(sides, "sides", count, clusters, scorer.threads);
  double* found = checked_out<double>(out, count);
  py::gil_scoped_release unlocked;
  scorer.beta(table, edge, scores, couples, count, found);
}

Filter checked_filter(const py::array& starts, const py::array& weights, int side) {
  const int outputs = length(weights), taps = length(weights, 1);
  const int* first = checked<int>(starts, "starts", {outputs});
  require(outputs > 0 && taps > 0, "a filter needs an output and a tap");
  const auto [low, high] = std::minmax(first[0], first[outputs - 1]);
  const auto [least, most] = std::minmax_element(first, first + outputs);
  require(*least == low && *most == high && low >= 0 && high <= side - taps,
          "a filter must run from one end to the other, inside the image");
  return {first, checked<int>(weights, "weights", {outputs, taps}), outputs, taps};
}

py::array resize(const std::string& isa, const py::array& pixels, bool transposed,
                 const py::array& x_starts, const py::array& x_weights, const py::array& y_starts,
                 const py::array& y_weights) {
  const Kernels& kernels = kernels_for(isa);
  const int height = length(pixels), width = length(pixels, 1);
  const auto* words = checked<std::uint32_t>(pixels, "pixels", {height, width});
  const Filter x = checked_filter(x_starts, x_weights, transposed ? height : width);
  const Filter y = checked_filter(y_starts, y_weights, transposed ? width : height);
  Array<std::uint8_t> out({3, y.outputs, x.outputs});
  const Resize job = {words, height, width, transposed, x, y, out.mutable_data()};
  {
    py::gil_scoped_release unlocked;
    kernels.resize(job);
  }
  return out;
}

}  // namespace

namespace fastflow::engine {
void bind(py::module_&);
}

PYBIND11_MODULE(_cpu, module) {
#if defined(__x86_64__)
  engine::bind(module);
#endif
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  // A forked child has none of its parent's threads, but GNU OpenMP would wait for them forever.
  // Parking them before the fork makes both sides start new ones when they next need any.
  module.def("survive_forks", [] {
    static const int registered =
        pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
    require(registered == 0, "cannot register a fork handler");
  });
  module.def("resize", &resize);
  py::class_<Sampler>(module, "Sampler").def(py::init(&make)).def("run", &run);
  py::class_<PairScorer>(module, "PairScorer")
      .def(py::init(&make_scorer))
      .def("cosines", &cosines)
      .def("mark", &mark)
      .def("nearest", &nearest)
      .def("beta", &beta);
}
