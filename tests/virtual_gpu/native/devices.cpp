// The cards, as the environment describes them, and errors.
#include <cstdio>
#include <sstream>

#include "machine.h"

namespace virtual_gpu {

thread_local int current = 0;
static thread_local cudaError_t last_error = cudaSuccess;
void (*without_gil)(const Work&) = [](const Work& wait) { wait(); };

static std::string setting(const char* name, const char* otherwise = "") {
  return getenv(name) ? getenv(name) : otherwise;
}

// A card is a line: its numbers, then its name.
Machine::Machine() : counts_only(setting("VIRTUAL_GPU_MODE") == "counts") {
  if (setting("CUDA_VISIBLE_DEVICES", "all").empty()) return;
  std::istringstream lines(setting("VIRTUAL_GPU_CARDS"));
  for (Card c; lines >> c.capability >> c.processors >> c.shared_kib >> c.l2_mib >> c.memory_mhz >>
                   c.bus_bits >> c.capacity &&
               getline(lines >> std::ws, c.name);) {
    c.capacity <<= 30;
    streams.push_back(new CUstream_st{int(cards.size())});
    cards.push_back(c);
  }
}

Machine& machine() {
  static auto* only = new Machine;  // never destroyed: libraries call in while they unload
  return *only;
}

Lock::Lock() : unique_lock(machine().mutex, std::try_to_lock) {
  if (!owns_lock()) without_gil([&] { lock(); });
}

OpenOperator*& open_operator() {
  thread_local OpenOperator* open = nullptr;
  return open;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

}  // namespace virtual_gpu

using namespace virtual_gpu;

Counts virtual_gpu_counts;

static int attribute(int which, int device) {
  const Card& c = machine().cards[device];
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return c.capability / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return c.capability % 10;
    case cudaDevAttrMultiProcessorCount:
      return c.processors;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return c.shared_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return (c.shared_kib + 1) << 10;
    case cudaDevAttrMaxRegistersPerBlock:
      return 65536;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxGridDimX:
      return 0x7fffffff;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrClockRate:
      return 1500000;
    case cudaDevAttrMemoryClockRate:
      return 1000 * c.memory_mhz;
    case cudaDevAttrGlobalMemoryBusWidth:
      return c.bus_bits;
    default:
      return 0;
  }
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* n) {
  return (*n = int(machine().cards.size())) ? cudaSuccess : fail(cudaErrorNoDevice);
}
cudaError_t cudaGetDevice(int* device) { return *device = current, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  return device < 0 || device >= int(machine().cards.size()) ? fail(cudaErrorInvalidDevice)
                                                             : (current = device, cudaSuccess);
}
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr a, int device) {
  return *value = attribute(a, device), cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* low, int* high) {
  return *low = 0, *high = -5, cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  const Card& c = machine().cards[device];
  *p = {};
  snprintf(p->name, sizeof p->name, "Virtual %s", c.name.c_str());
  p->major = c.capability / 10, p->minor = c.capability % 10;
  p->multiProcessorCount = c.processors;
  p->totalGlobalMem = c.capacity, p->l2CacheSize = c.l2_mib << 20, p->memoryBusWidth = c.bus_bits;
  p->sharedMemPerBlock = 48 << 10, p->sharedMemPerBlockOptin = c.shared_kib << 10;
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  p->warpSize = 32, p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->maxBlocksPerMultiProcessor = 32;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 0x7fffffff, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->unifiedAddressing = 1, p->pciBusID = p->uuid.bytes[0] = device;
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorAssert) return machine().fault.c_str();
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorStreamCaptureUnsupported)
    return "operation not permitted when stream is capturing";
  if (error == cudaErrorStreamCaptureInvalidated)
    return "operation failed due to a previous error during capture";
  thread_local std::string text;
  return (text = "virtual CUDA error " + std::to_string(error)).c_str();
}
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute a, CUdevice device) {
  return *value = attribute(a, device), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = CUcontext(&machine()), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = cudaGetErrorString(cudaError_t(error)), CUDA_SUCCESS;
}

int nvmlDeviceGetCount_v2(int* n) { return *n = machine().cards.size(), 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* n) { return *n = 0; }

}  // extern "C"
