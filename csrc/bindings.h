// What Python sees of a backend. Sizes and types are bound once in a `Matmul`; a call passes
// addresses and a stream.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "api.h"

namespace safeq {

using Address = uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Weight located(Weight weight, Address data, Address scales, Address tables) {
  weight.data = at<uint8_t>(data);
  weight.scales = at(scales);
  weight.tables = at<float>(tables);
  return weight;
}

inline void run_dequantize(const Weight& format, Address data, Address scales, Address tables,
                           Address out, int dtype, Address stream) {
  dequantize(located(format, data, scales, tables), at(out), Dtype(dtype), at(stream));
}

// A product's data, scales, tables, x, bias, out, A, B, scaling, xa and partial.
using Arguments = std::tuple<Address, Address, Address, Address, Address, Address, Address, Address,
                            float, Address, Address>;

inline void locate(Matmul& p, int rows, const Arguments& operands) {
  const auto [data, scales, tables, x, bias, out, A, B, scaling, xa, partial] = operands;
  p.weight = located(p.weight, data, scales, tables);
  p.rows = rows;
  p.x = at(x);
  p.bias = at(bias);
  p.out = at(out);
  p.A = at(A);
  p.B = at(B);
  p.scaling = scaling;
  p.xa = at<float>(xa);
  p.partial = at<float>(partial);
}

inline void run_matmul(Matmul p, int rows, Address data, Address scales, Address tables,
                       Address x, Address bias, Address out, Address A, Address B, float scaling,
                       Address xa, Address partial, Address stream) {
  locate(p, rows, {data, scales, tables, x, bias, out, A, B, scaling, xa, partial});
  matmul(p, at(stream));
}

inline void run_shared(Launch launch, int rows, const std::vector<Arguments>& operands,
                       Address stream) {
  if (int(operands.size()) != launch.count)
    throw std::invalid_argument("a launch takes one tuple of operands for each segment");
  for (int i = 0; i < launch.count; ++i) locate(launch.segments[i], rows, operands[i]);
  shared_matmul(launch, at(stream));
}

// The `Matmul` of one call on a stack of experts.
inline Matmul grouped(Matmul p, int count, int fan_out, Address experts, Address order,
                      Address offsets, int64_t b_expert_stride, int64_t b_feature_stride,
                      int64_t b_rank_stride) {
  p.groups = {count,
              fan_out,
              at<int32_t>(experts),
              at<int32_t>(order),
              at<int32_t>(offsets),
              b_expert_stride,
              b_feature_stride,
              b_rank_stride};
  return p;
}

// `Guard` wraps each launch.
template <class... Guard>
pybind11::class_<Matmul> bind_launchers(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<Weight>(module, "Format", py::module_local())
      .def(py::init([](int bits, int out_features, int in_features, int block_shift,
                       int nested_shift, int layout) {
        return Weight{nullptr,     nullptr,     nullptr,      bits,          out_features,
                      in_features, block_shift, nested_shift, Layout(layout)};
      }))
      .def("dequantize", &run_dequantize, py::call_guard<Guard...>());

  return py::class_<Matmul>(module, "Matmul", py::module_local())
      .def(py::init([](const Weight& format, bool transposed, int x_dtype, int bias_dtype,
                       int out_dtype, int adapter_dtype, int rank, int xa_splits, bool projects,
                       int features, int tokens, int warps, int splits) {
        Matmul p{};
        p.weight = format;
        p.transposed = transposed;
        p.x_dtype = Dtype(x_dtype);
        p.bias_dtype = Dtype(bias_dtype);
        p.out_dtype = Dtype(out_dtype);
        p.adapter_dtype = Dtype(adapter_dtype);
        p.rank = rank;
        p.xa_splits = xa_splits;
        p.projects = projects;
        p.tile = {features, tokens, warps};
        p.splits = splits;
        return p;
      }))
      .def("grouped", &grouped)
      .def("matmul", &run_matmul, py::call_guard<Guard...>());
}

template <class... Guard>
void bind_shared(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<Launch>(module, "Launch", py::module_local())
      .def(py::init([](const std::vector<Matmul>& segments, int activation) {
        if (segments.empty() || segments.size() > kMostSegments)
          throw std::invalid_argument("a launch has one to three segments");
        if (activation && segments.size() != 2)
          throw std::invalid_argument("a gated activation takes two segments");
        Launch launch{{}, int(segments.size()), Activation(activation)};
        std::copy(segments.begin(), segments.end(), launch.segments);
        return launch;
      }))
      .def("matmul", &run_shared, py::call_guard<Guard...>());
}

}  // namespace safeq
