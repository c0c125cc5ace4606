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
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <type_traits>
#include <vector>

#include "../api.h"

namespace safeq {

struct Values {
  void* data;  // null for a bias that is not there
  Dtype dtype;
};

// An adapter: A is [rank, in_features], and B [out_features, rank].
struct Factors {
  const void *A, *B;
  Dtype dtype;
  int rank;
  float scaling;
};

// Sequences of `length` rows, each of which has the adapter that its owner names, or none at -1.
struct MultiLora {
  std::vector<Factors> adapters;
  std::vector<int> owners;
  int length, in_features, out_features;
};

// One token for each row, with `heads` of `channels`, of which the first `rotated` turn.
struct Rotation {
  int64_t rows, heads, row_stride, head_stride, table_stride;
  int channels, rotated, table_width;
};

struct Bytes {
  const uint8_t* data;
  int64_t size;
};

using Fingerprint = std::array<uint64_t, 8>;

// safeq/backends/specs/ says what they compute.
struct Kernels {
  void (*dequantize)(const Weight& weight, void* out, Dtype dtype);
  void (*matmul)(const Launch& launch);
  void (*norms)(const Weight& weight, Dtype dequantized, Dtype compute, const Factors& adapter,
                float* out);
  void (*scale)(Values out, Values z, const float* dora_scale, Values bias, int64_t rows,
                int width);
  void (*scale_back)(Values dz, float* sums, Values dy, Values z, const float* dora_scale,
                     int64_t rows, int width);
  void (*multi_lora)(Values out, Values x, const MultiLora& batch);
  void (*rms_norm)(void* out, float* factors, Values x, Values weight, float eps, float offset,
                   int64_t rows, int width);
  void (*rope)(void* out, Values x, const void* cos, const void* sin, const Rotation& rotation);
  Fingerprint (*fingerprint)(const std::vector<Bytes>& parts);
};

extern const Kernels kAvx2, kAvx512;

enum class bfloat16 : uint16_t {};
enum class half : uint16_t {};

constexpr int kStep = 64;     // weights that are dequantized together; they have one scale, or two
constexpr int kFeatures = 4;  // rows of the weight that are read together

}  // namespace safeq
