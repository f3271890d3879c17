// The Python boundary of the classifier's kernels. Steps come from fastflow/engines/native alone,
// and are trusted to lie within their arrays. What each call brings is checked.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <string>

#include "../sampler.h"
#include "network.h"

namespace py = pybind11;

namespace fastflow::engine {

extern const Kernels avx512vnni, avx512, avx2;

namespace {

template <class T>
using Dense = py::array_t<T, py::array::c_style>;

void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

const Kernels& kernels_for(const std::string& isa) {
  for (const auto* supported : supported_kernels()) {
    for (const Kernels* own : {&avx512vnni, &avx512, &avx2}) {
      if (isa == own->name && isa == supported->name) return *own;
    }
  }
  throw py::value_error("this processor cannot run that instruction set");
}

template <class T>
T field(py::handle object, const char* name) {
  return object.attr(name).cast<T>();
}

template <class T, int N>
void copy_field(py::handle object, const char* name, T (&to)[N]) {
  std::copy_n(field<std::array<T, N>>(object, name).begin(), N, to);
}

template <class T>
const T* data_of(py::handle array) {
  if (array.is_none()) return nullptr;
  require(Dense<T>::check_(array), "a step's array is strided, or has the wrong type");
  return py::reinterpret_borrow<Dense<T>>(array).data();
}

View view_of(py::handle given) {
  if (given.is_none()) return {};
  View view = {data_of<float>(given.attr("constant")),
               field<Index>(given, "offset"),
               field<Index>(given, "place"),
               field<Index>(given, "size"),
               {},
               true};
  copy_field(given, "strides", view.strides);
  return view;
}

Step step_of(py::handle given) {
  Step step = {};
  step.kind = Kind(field<int>(given, "kind"));
  step.math = Math(field<int>(given, "math"));
  step.activation = Activation(field<int>(given, "activation"));
  step.out = view_of(given.attr("out")), step.x = view_of(given.attr("x"));
  step.y = view_of(given.attr("y")), step.z = view_of(given.attr("z"));
  copy_field(given, "sizes", step.sizes);
  copy_field(given, "window", step.window);
  copy_field(given, "stride", step.stride);
  copy_field(given, "padding", step.padding);
  copy_field(given, "dilation", step.dilation);
  const auto source = field<std::array<int, 3>>(given, "source");
  step.height = source[0], step.width = source[1], step.depth = source[2];
  step.weights = data_of<Word>(given.attr("weights"));
  step.gain = data_of<float>(given.attr("gain")), step.bias = data_of<float>(given.attr("bias"));
  step.bounds = data_of<int>(given.attr("bounds"));
  step.low = field<float>(given, "low"), step.high = field<float>(given, "high");
  step.scale = field<float>(given, "scale");
  step.adds_last = field<bool>(given, "adds_last");
  step.tile = field<int>(given, "tile");
  return step;
}

std::unique_ptr<Network> make(const std::string& isa, const py::list& steps,
                              const std::vector<std::pair<py::object, Index>>& outputs,
                              py::handle layout) {
  std::vector<Step> own;
  for (py::handle step : steps) own.push_back(step_of(step));
  std::vector<Network::Output> results;
  for (const auto& [view, size] : outputs) results.push_back({view_of(view), size});
  return std::make_unique<Network>(
      kernels_for(isa), std::move(own), std::move(results),
      Network::Layout{field<Index>(layout, "early"), field<int>(layout, "group"),
                      field<Index>(layout, "early_floats"), field<Index>(layout, "image_floats")});
}

// The outputs, and then the coarseness.
py::list run(const Network& network, const py::array& pixels, const Dense<float>& affine,
             int threads, Dense<float> memory) {
  const bool bytes = py::array_t<std::uint8_t>::check_(pixels);
  const int* sizes = network.steps()[0].sizes + kAxes - 3;
  require(bytes || py::array_t<float>::check_(pixels), "the pixels must be uint8 or float32");
  require(pixels.ndim() == 4 && pixels.shape(1) == sizes[2] && pixels.shape(2) == sizes[0] &&
              pixels.shape(3) == sizes[1] && affine.size() == 2 * sizes[2],
          "the pixels have the wrong shape");
  require(threads > 0 && memory.size() >= network.memory_floats(threads, pixels.shape(0)),
          "there must be a thread, and memory for each");
  Dense<float> coarseness({pixels.shape(0), py::ssize_t(network.steps().size())});
  std::fill_n(coarseness.mutable_data(), coarseness.size(), 0.0f);
  Call call = {};
  call.pixels = {pixels.data(), {}, bytes, affine.data(), affine.data() + sizes[2]};
  call.image_stride = pixels.strides(0), call.images = pixels.shape(0);
  call.coarseness = coarseness.mutable_data();
  call.threads = threads, call.memory = memory.mutable_data();
  for (int i = 0; i < 3; ++i) call.pixels.strides[i] = pixels.strides(i + 1) / pixels.itemsize();
  py::list outputs;
  for (const auto& output : network.outputs()) {
    Dense<float> array({call.images, output.size});
    call.outputs.push_back(array.mutable_data());
    outputs.append(array);
  }
  outputs.append(coarseness);
  py::gil_scoped_release unlocked;
  network.run(call);
  // The first step narrows nothing, and its coarseness is infinite if an output is not a number.
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    const Index size = network.outputs()[i].size;
    for (Index image = 0; image < call.images; ++image) {
      int spoilt = 0;
      for (Index k = 0; k < size; ++k) spoilt |= !std::isfinite(call.outputs[i][image * size + k]);
      if (spoilt) call.coarseness[image * network.steps().size()] = INFINITY;
    }
  }
  return outputs;
}

// Each of [count, depth, columns] matrices, end to end.
void pack(const std::string& isa, int math, const py::array_t<float>& matrices, Dense<Word> out) {
  const Kernels& kernels = kernels_for(isa);
  const auto from = matrices.unchecked<3>();
  const int depth = int(from.shape(1)), columns = int(from.shape(2));
  const Index words = kernels.packed_words(Math(math), depth, columns);
  require(out.size() == from.shape(0) * words, "out has the wrong size");
  Word* to = out.mutable_data();
  std::vector<float> scratch(16 * std::size_t(depth));
  py::gil_scoped_release unlocked;
  for (Index i = 0; i < from.shape(0); ++i) {
    kernels.pack(Math(math), from.data(i, 0, 0), matrices.strides(1) / 4, matrices.strides(2) / 4,
                 depth, columns, to + i * words, scratch.data());
  }
}

}  // namespace

void bind(py::module_& module) {
  module.def("packed_words", [](const std::string& isa, int math, int depth, int columns) {
    return kernels_for(isa).packed_words(Math(math), depth, columns);
  });
  module.def("pack", &pack, py::arg(), py::arg(), py::arg(), py::arg().noconvert());
  py::class_<Network>(module, "Network")
      .def(py::init(&make), py::keep_alive<1, 3>())
      .def("memory_floats", &Network::memory_floats)
      .def("run", &run, py::arg(), py::arg(), py::arg(), py::arg().noconvert());
}

}  // namespace fastflow::engine
