// As much of CUDA's runtime and built-in functions as csrc/ uses, on the emulated machine.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <driver_types.h>
#include <vector_functions.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "machine.h"

#define CUDART_VERSION 13000

#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaDriverGetVersion(int* version) {
  return *version = CUDART_VERSION, cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* limit, cudaDeviceAttr, int) {
  return *limit = emulator::kMostSharedBytes, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  *attributes = {};
  attributes->ptxVersion = EMULATED_ARCH;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) {
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel,
                               Arguments... arguments) {
  emulator::run_grid(config->gridDim, config->blockDim.x, config->dynamicSmemBytes,
                     [&] { kernel(arguments...); });
  return cudaSuccess;
}

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}

inline void __syncthreads() { emulator::barrier(); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __ldcg(const float* address) { return *address; }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t((uint64_t(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
  return sum;
}

inline int __reduce_add_sync(uint32_t, int value) {
  emulator::with_warp(&value, [](void* const* lanes) {
    int sum = 0;
    for (int i = 0; i < 32; ++i) sum += *static_cast<int*>(lanes[i]);
    for (int i = 0; i < 32; ++i) *static_cast<int*>(lanes[i]) = sum;
  });
  return value;
}

inline float __shfl_sync(uint32_t, float value, uint32_t source, int width = 32) {
  struct Lane {
    float value, result;
    uint32_t source;
  } own{value, 0, threadIdx.x % 32 / width * width + source % width};
  emulator::with_warp(&own, [](void* const* lanes) {
    const auto all = reinterpret_cast<Lane* const*>(lanes);
    for (int i = 0; i < 32; ++i) all[i]->result = all[all[i]->source]->value;
  });
  return own.result;
}
