// What the operator layer needs of the virtual runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace virtual_gpu {

using Work = std::function<void()>;

// What an operator's own CUDA host code has asked for. While one is open, launches and writes to
// the device are checked and counted, but do nothing: the operator layer supplies their values.
struct OpenOperator {
  bool opaque;  // operators within this one get no values of their own
  int launches = 0;
  bool waited = false;
};

OpenOperator*& open_operator();
cudaError_t enqueue(cudaStream_t stream, Work work);

// Set by the operator layer, so that no thread waits for the device's lock while it has Python's.
extern void (*without_gil)(const Work&);

constexpr int kPinned = -1, kPageable = -2;  // in place of a device's index

}  // namespace virtual_gpu

extern "C" int virtual_gpu_device_of(const void* address);
