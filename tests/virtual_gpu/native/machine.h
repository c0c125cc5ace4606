// A CUDA runtime, driver, cuBLAS and NVML with no GPU behind them. Device memory is host memory,
// and a stream is a queue of closures, which run as late as CUDA's ordering rules allow.
#pragma once

#include <cuda.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime.h"

#define TRY(call) \
  if (cudaError_t error = (call)) return error

namespace virtual_gpu {

struct Card {
  std::string name;
  int capability, processors, shared_kib, l2_mib, memory_mhz, bus_bits;
  size_t capacity, used = 0;
};

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  cudaStream_t origin;
  std::thread::id thread = std::this_thread::get_id();
  bool invalid = false;
  std::set<cudaStream_t> unjoined;
  std::shared_ptr<std::vector<Work>> nodes = std::make_shared<std::vector<Work>>();
};

struct Block {
  size_t size;
  int device;  // or kPinned
};

struct Machine {
  std::vector<Card> cards;
  bool counts_only;  // kernels get no values, and new memory is not touched

  std::recursive_mutex mutex;
  std::map<char*, Block> blocks;
  std::vector<cudaStream_t> streams;  // first each device's legacy stream
  std::map<unsigned long long, Capture*> captures;
  unsigned long long last_capture = 0;
  std::unordered_map<const void*, const char*> kernels;
  std::string fault;

  Machine();
};

Machine& machine();

struct Lock : std::unique_lock<std::recursive_mutex> {
  Lock();
};

struct Counts {
  std::atomic<uint64_t> launches, graphs, waits;
};

extern thread_local int current;  // device

cudaError_t fail(cudaError_t error);
cudaError_t fail_if_unsafe();  // for calls that a capture forbids
cudaStream_t resolved(cudaStream_t stream);
void drain(cudaStream_t stream, uint64_t position);
void drain_device(int device);

}  // namespace virtual_gpu

extern "C" virtual_gpu::Counts virtual_gpu_counts;

struct CUstream_st {
  int device, priority = 0;
  std::deque<virtual_gpu::Work> queue;
  uint64_t issued = 0, done = 0;
  virtual_gpu::Capture* capture = nullptr;
};
