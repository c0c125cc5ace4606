// safeq._cpu: it passes each call on to the kernels of one instruction set, and runs on any.
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "../bindings.h"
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

// Python passes each tensor as its address and its dtype's number.
using Tensor = std::pair<Address, int>;
using Adapter = std::tuple<Address, Address, int, int, float>;

Values values_of(Tensor tensor) { return {at(tensor.first), Dtype(tensor.second)}; }

Factors factors_of(const Adapter& adapter) {
  const auto [A, B, dtype, rank, scaling] = adapter;
  return {at(A), at(B), Dtype(dtype), rank, scaling};
}

void norms(const Weight& format, Address data, Address scales, Address tables, int dequantized,
           int compute, const Adapter& adapter, Address out) {
  kernels().norms(located(format, data, scales, tables), Dtype(dequantized), Dtype(compute),
                  factors_of(adapter), at<float>(out));
}

void scale(Tensor out, Tensor z, Address dora_scale, Tensor bias, int64_t rows, int width) {
  kernels().scale(values_of(out), values_of(z), at<float>(dora_scale), values_of(bias), rows,
                  width);
}

void scale_back(Tensor dz, Address sums, Tensor dy, Tensor z, Address dora_scale, int64_t rows,
                int width) {
  kernels().scale_back(values_of(dz), at<float>(sums), values_of(dy), values_of(z),
                       at<float>(dora_scale), rows, width);
}

void multi_lora(Tensor out, Tensor x, const std::vector<Adapter>& adapters, std::vector<int> owners,
                int length, int in_features, int out_features) {
  MultiLora batch{{}, std::move(owners), length, in_features, out_features};
  for (const Adapter& adapter : adapters) batch.adapters.push_back(factors_of(adapter));
  kernels().multi_lora(values_of(out), values_of(x), batch);
}

void rms_norm(Address out, Address factors, Tensor x, Tensor weight, float eps, float offset,
              int64_t rows, int width) {
  kernels().rms_norm(at(out), at<float>(factors), values_of(x), values_of(weight), eps, offset,
                     rows, width);
}

void rope(Address out, Tensor x, Address cos, Address sin, int64_t rows, int64_t heads,
          int64_t row_stride, int64_t head_stride, int64_t table_stride, int channels, int rotated,
          int table_width) {
  kernels().rope(
      at(out), values_of(x), at(cos), at(sin),
      {rows, heads, row_stride, head_stride, table_stride, channels, rotated, table_width});
}

// Of memory, given as each part's address and then its size.
pybind11::bytes fingerprint(const pybind11::args& numbers) {
  std::vector<Bytes> parts;
  for (size_t i = 0; i + 1 < numbers.size(); i += 2)
    parts.push_back({at<uint8_t>(numbers[i].cast<Address>()), numbers[i + 1].cast<int64_t>()});
  const Fingerprint words = kernels().fingerprint(parts);
  return {reinterpret_cast<const char*>(words.data()), sizeof(words)};
}

}  // namespace

void dequantize(const Weight& weight, void* out, Dtype dtype, Stream) {
  kernels().dequantize(weight, out, dtype);
}

void shared_matmul(const Launch& launch, Stream) {
  for (int i = 0; i < launch.count; ++i)
    if (launch.segments[i].transposed && launch.segments[i].projects)
      throw std::invalid_argument("a transposed product must be given its xa");
  kernels().matmul(launch);
}

void matmul(const Matmul& m, Stream stream) { shared_matmul({{m}, 1, Activation::none}, stream); }

}  // namespace safeq

PYBIND11_MODULE(_cpu, module) {
  safeq::bind_launchers<pybind11::gil_scoped_release>(module);  // a call does the work itself
  safeq::bind_shared<pybind11::gil_scoped_release>(module);
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;
  module.def("norms", &safeq::norms, unlocked);
  module.def("scale", &safeq::scale, unlocked);
  module.def("scale_back", &safeq::scale_back, unlocked);
  module.def("multi_lora", &safeq::multi_lora, unlocked);
  module.def("rms_norm", &safeq::rms_norm);
  module.def("rope", &safeq::rope);
  module.def("fingerprint", &safeq::fingerprint);
  module.def("instruction_sets", &safeq::instruction_sets);
  module.def("select", &safeq::select);
  module.def("has_matrix_tiles", [] { return bool(__builtin_cpu_supports("amx-bf16")); });
}
