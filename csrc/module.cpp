#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/headeronly/version.h>

#include "autograd.h"
#include "cpu/operators.h"
#include "cpu/simd/vector.h"

namespace py = pybind11;

namespace {

using namespace fedrf::cpu;

auto cpu_loss(const LossInputs& inputs, const LossOptions& options, const LossNeeds& needs) {
  const LossResult result = compute_loss(inputs, options, needs);
  return std::tuple{result.value, result.median, result.gradients};
}

py::dict build_info() {
  using namespace py::literals;
#ifdef __clang__
  const char* compiler = "Clang " __clang_version__;
#else
  const char* compiler = "GCC " __VERSION__;
#endif
#ifdef _OPENMP
  const bool openmp = true;
#else
  const bool openmp = false;
#endif
  return py::dict("instruction_set"_a = kInstructionSet, "tile"_a = py::make_tuple(kTileRows, kPanelWidth),
                  "compiler"_a = compiler, "torch"_a = TORCH_VERSION, "openmp"_a = openmp);
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  // These wrappers release the GIL and turn torch's C++ errors into the matching Python exceptions.
  module.def("sketch", torch::wrap_pybind_function_no_gil(fedrf::sketch));
  module.def("cpu_forward", torch::wrap_pybind_function_no_gil(fedrf::cpu::sketch_forward));
  module.def("cpu_backward", torch::wrap_pybind_function_no_gil(fedrf::cpu::sketch_backward));
  module.def("cpu_median_distance", torch::wrap_pybind_function_no_gil(fedrf::cpu::median_distance));
  module.def("cpu_loss", torch::wrap_pybind_function_no_gil(cpu_loss));
  module.def("cpu_loss_with_autograd", torch::wrap_pybind_function_no_gil(fedrf::loss_on_cpu));
  module.def("attach_gradients", torch::wrap_pybind_function(fedrf::attach_gradients));
  module.def("build_info", build_info);
}
