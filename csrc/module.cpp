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

py::dict build_info() {
  using namespace fedrf::cpu;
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
  module.def("cpu_gaussian_form", torch::wrap_pybind_function_no_gil(fedrf::cpu::gaussian_form));
  module.def("cpu_gaussian_mmd", torch::wrap_pybind_function_no_gil(fedrf::cpu::gaussian_mmd));
  module.def("cpu_sets_form", torch::wrap_pybind_function_no_gil(fedrf::cpu::sets_form));
  module.def("cpu_remove_scaling", torch::wrap_pybind_function_no_gil(fedrf::cpu::remove_scaling));
  module.def("build_info", build_info);
}
