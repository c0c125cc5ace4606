// Launching, and turning run-time types into template arguments.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>

#include "api.h"
#include "ptx.cuh"

namespace safeq {

__host__ __device__ constexpr int ceil_div(int64_t a, int b) { return int((a + b - 1) / b); }

inline void require(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next launch is not blamed
  throw std::runtime_error(cudaGetErrorString(status));
}

// With programmatic dependent launch where there is one, so each kernel must call
// await_previous_kernel.
template <auto kKernel, class... Arguments>
void launch(dim3 grid, int threads, size_t shared_bytes, Stream stream, Arguments... arguments) {
  constexpr int kMostDevices = 64;
  static std::atomic<int> architectures[kMostDevices];
  int device;
  require(cudaGetDevice(&device));
  int architecture = device < kMostDevices ? architectures[device].load() : 0;
  if (!architecture) {
    cudaFuncAttributes attributes;
    int limit;
    require(cudaFuncGetAttributes(&attributes, kKernel));
    require(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    require(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 limit - int(attributes.sharedSizeBytes)));
    architecture = attributes.ptxVersion;
    if (device < kMostDevices) architectures[device] = architecture;
  }
  // Older code has no wait in it, even when it runs on a newer device, and must not start early.
  cudaLaunchAttribute start_early{cudaLaunchAttributeProgrammaticStreamSerialization};
  start_early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid,         dim3(threads),
                                  shared_bytes, static_cast<cudaStream_t>(stream),
                                  &start_early, architecture >= 90 ? 1u : 0u};
  require(cudaLaunchKernelEx(&config, kKernel, arguments...));
}

template <class Body>
void for_16_bit_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::bfloat16) body(bfloat16{});
  else if (dtype == Dtype::float16) body(half{});
  else throw std::runtime_error("this kernel takes float16 or bfloat16");
}

template <class Body>
void for_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::float32) body(float{});
  else for_16_bit_dtype(dtype, body);
}

template <class Body>
void for_bits(const Weight& weight, Body body) {
  if (weight.bits == 4) body(std::integral_constant<int, 4>{});
  else body(std::integral_constant<int, 8>{});
}

}  // namespace safeq
