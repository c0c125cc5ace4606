// safeq._cpu: the kernels for processors with AVX512-BF16. This file alone runs on any.
#include "../plans.h"

PYBIND11_MODULE(_cpu, module) {
  safeq::bind_plans<pybind11::gil_scoped_release>(module);  // a call does the work itself
  module.def("supported", [] { return bool(__builtin_cpu_supports("avx512bf16")); });
  module.def("has_matrix_tiles", [] { return bool(__builtin_cpu_supports("amx-bf16")); });
}
