// safeq._cpu: it passes each call on to the kernels of one instruction set, and runs on any.
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>

#include "../plans.h"
#include "kernels.h"

namespace safeq {
namespace {

const Kernels* selected = nullptr;

// Those that this processor has, the fastest first.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  if (__builtin_cpu_supports("avx512bf16")) names.push_back("AVX512-BF16");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2"))
    names.push_back("AVX2");
  return names;
}

void select(const std::string& name) {
  const auto names = instruction_sets();
  if (std::find(names.begin(), names.end(), name) == names.end())
    throw std::invalid_argument("safeq has no " + name + " kernels that this processor runs");
  selected = name == "AVX2" ? &kAvx2 : &kAvx512;
}

const Kernels& kernels() {
  if (!selected) throw std::logic_error("no instruction set is selected");
  return *selected;
}

}  // namespace

void dequantize(const Weight& weight, void* out, Dtype dtype, Stream) {
  kernels().dequantize(weight, out, dtype);
}

void multiply(const Product& product, Stream) {
  if (product.transposed && product.projects)
    throw std::invalid_argument("a transposed product must be given its xa");
  kernels().multiply(product);
}

}  // namespace safeq

PYBIND11_MODULE(_cpu, module) {
  safeq::bind_plans<pybind11::gil_scoped_release>(module);  // a call does the work itself
  module.def("instruction_sets", &safeq::instruction_sets);
  module.def("select", &safeq::select);
  module.def("has_matrix_tiles", [] { return bool(__builtin_cpu_supports("amx-bf16")); });
}
