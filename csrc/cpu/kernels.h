// The kernels are written once, in headers, and compiled for each instruction set by a file of its
// own: avx2.cpp and avx512.cpp.
//
// The linker keeps one copy of an inline function, and must never pick one that the processor
// cannot run. So those headers keep everything in an unnamed namespace, and take the standard
// library from here, before an instruction set is switched on.
#pragma once

#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 suspects its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#include "../api.h"

namespace safeq {

struct Kernels {
  void (*dequantize)(const Weight& weight, void* out, Dtype dtype);
  void (*multiply)(const Product& product);
};

extern const Kernels kAvx2, kAvx512;

enum class bfloat16 : uint16_t {};
enum class half : uint16_t {};

constexpr int kStep = 64;     // weights that are decoded together; they share a scale
constexpr int kFeatures = 4;  // rows of the weight that are read together

}  // namespace safeq
