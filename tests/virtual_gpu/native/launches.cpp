// Launches, by the runtime, the driver and cuBLAS: each is checked and counted, and does nothing.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "machine.h"

using namespace virtual_gpu;

static thread_local struct {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
} pushed;

static cudaError_t launch(const void* kernel, dim3 grid, size_t shared, cudaStream_t s) {
  Lock lock;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535)
    return fail(cudaErrorInvalidConfiguration);
  if (shared > size_t(machine().cards[current].shared_kib) << 10)
    return fail(cudaErrorInvalidValue);
  if (resolved(s)->device != current) return fail(cudaErrorInvalidResourceHandle);
  ++virtual_gpu_counts.launches;
  if (open_operator()) ++open_operator()->launches;
  else if (auto name = machine().kernels.extract(kernel); name && !machine().counts_only)
    fprintf(stderr, "virtual GPU: no values for %.150s\n", name.mapped());
  return enqueue(s, nullptr);
}

extern "C" {

void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  machine().kernels[kernel] = name;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return *handle = kernel, cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t s) {
  return pushed = {grid, block, shared, s}, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* s) {
  return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *s = pushed.stream,
         cudaSuccess;
}
cudaError_t cudaLaunchKernel(const void* k, dim3 grid, dim3, void**, size_t shared,
                             cudaStream_t s) {
  return launch(k, grid, shared, s);
}
cudaError_t __cudaLaunchKernel(const void* k, dim3 grid, dim3, void**, size_t shared,
                               cudaStream_t s) {
  return launch(k, grid, shared, s);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* k, void**) {
  return launch(k, c->gridDim, c->dynamicSmemBytes, c->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* a, const void*) {
  *a = {};
  a->maxThreadsPerBlock = 1024, a->numRegs = 32;
  int capability = machine().cards[current].capability;
  // torch's wheels have no code for 8.9, where that for 8.6 runs.
  return a->ptxVersion = a->binaryVersion = capability == 89 ? 86 : capability, cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n, const void*, int, size_t,
                                                                   unsigned) {
  return *n = 2, cudaSuccess;
}

int virtual_gpu_succeed() { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  if (!(*function = dlsym(self, name))) *function = (void*)virtual_gpu_succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return *module = CUmodule(&machine()), CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return *function = CUfunction(&machine()), CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute a, CUfunction) {
  return *value = a == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned, unsigned,
                        unsigned, unsigned shared, CUstream s, void**, void**) {
  return CUresult(launch(f, {x, y, z}, shared, s));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void**, void**) {
  return CUresult(
      launch(f, {c->gridDimX, c->gridDimY, c->gridDimZ}, c->sharedMemBytes, c->hStream));
}

// A cuBLAS product writes NaN to the start of its workspace.
struct Blas {
  cudaStream_t stream;
  void* workspace;
};
int cublasCreate_v2(Blas** handle) {
  Lock lock;
  return *handle = new Blas{}, fail_if_unsafe() ? 1 : 0;  // the real one allocates
}
int cublasSetStream_v2(Blas* handle, cudaStream_t s) {
  return handle->stream = s, handle->workspace = nullptr, 0;
}
int cublasSetWorkspace_v2(Blas* handle, void* workspace) {
  return handle->workspace = workspace, 0;
}
int cublasGetMathMode(Blas*, int* mode) { return *mode = 0; }
int virtual_gpu_product(Blas* handle) {
  if (void* workspace = handle->workspace; workspace && !machine().counts_only)
    enqueue(handle->stream, [=] { memset(workspace, 0xff, 4096); });
  return launch(nullptr, {}, 0, handle->stream) ? 13 : 0;
}
int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, cudaStream_t s) {
  return launch(nullptr, {}, 0, s) ? 13 : 0;
}
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return *found = 1, 0;
}

}  // extern "C"

#define ALIASES(target, names)                                                              \
  asm(".irp name, " names "\n.globl \\name\n.type \\name, @function\n.set \\name, " #target \
      "\n.endr");

ALIASES(virtual_gpu_product,
        "cublasGemmEx, cublasGemmStridedBatchedEx, cublasSgemm_v2, cublasSgemmEx, cublasDgemm_v2, "
        "cublasSgemmStridedBatched, cublasDgemmStridedBatched, cublasSgemv_v2, cublasDgemv_v2, "
        "cublasSdot_v2, cublasDdot_v2, cublasDotEx, cublasStrsm_v2, cublasStrsmBatched")
ALIASES(virtual_gpu_succeed,
        "__cudaRegisterFatBinaryEnd, __cudaUnregisterFatBinary, __cudaRegisterVar, "
        "cudaFuncSetAttribute, cudaStreamDestroy, cudaHostRegister, cudaHostUnregister, "
        "cudaMemset, cudaDeviceGetPCIBusId, cuInit, cuCtxSetCurrent, cuCtxGetLimit, "
        "cuCtxSetLimit, cuDevicePrimaryCtxRetain, cuFuncSetAttribute, cuFuncSetCacheConfig, "
        "cuModuleUnload, cuTensorMapEncodeTiled, cublasDestroy_v2, cublasSetMathMode, "
        "cublasGetPointerMode_v2, cublasSetPointerMode_v2, cublasLtMatmulDescCreate, "
        "cublasLtMatmulDescDestroy, cublasLtMatmulDescSetAttribute, "
        "cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy, "
        "cublasLtMatmulPreferenceSetAttribute, cublasLtMatrixLayoutCreate, "
        "cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutSetAttribute, nvmlInit, nvmlInit_v2, "
        "nvmlDeviceGetHandleByPciBusId_v2, nvmlDeviceGetNvLinkRemoteDeviceType, "
        "nvmlDeviceGetNvLinkRemotePciInfo_v2, nvmlSystemGetCudaDriverVersion_v2")
