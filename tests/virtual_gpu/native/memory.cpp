// Allocations and copies. New memory holds NaN, and freed memory cannot be touched.
#include <sys/mman.h>

#include <cstring>

#include "machine.h"

using namespace virtual_gpu;

namespace {

const Block* block_of(const void* address) {
  auto after = machine().blocks.upper_bound((char*)address);
  if (after == machine().blocks.begin()) return nullptr;
  --after;
  return (char*)address < after->first + after->second.size ? &after->second : nullptr;
}

char* pages(void* at, size_t size, int access) {
  return (char*)mmap(at, size, access,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

bool has_room(int device, size_t size) {
  const Card& card = machine().cards[device];
  return card.used + size <= card.capacity;
}

cudaError_t allocate(void** address, size_t size, int device) {
  Lock lock;
  TRY(fail_if_unsafe());
  if (device != kPinned && !has_room(device, size)) return fail(cudaErrorMemoryAllocation);
  *address = pages(0, size + 1, PROT_READ | PROT_WRITE);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  if (!machine().counts_only && size <= 64 << 20) memset(*address, 0xff, size);  // NaN, or -1
  machine().blocks[(char*)*address] = {size, device};
  if (device != kPinned) machine().cards[device].used += size;
  return cudaSuccess;
}

// The addresses stay reserved, so that a graph which still uses them crashes.
cudaError_t release(void* address) {
  Lock lock;
  if (!address) return cudaSuccess;
  TRY(fail_if_unsafe());
  auto [size, device] = machine().blocks.at((char*)address);
  ++virtual_gpu_counts.waits;
  drain_device(device == kPinned ? current : device);
  pages(address, size + 1, PROT_NONE);
  if (device != kPinned) machine().cards[device].used -= size;
  machine().blocks.erase((char*)address);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, current); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return allocate(address, size, kPinned);
}
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Lock lock;
  const Card& card = machine().cards[current];
  return *total = card.capacity, *free = card.capacity - card.used, cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void* address) {
  Lock lock;
  const Block* block = block_of(address);
  *a = {};
  if (block)
    *a = {block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice, std::max(block->device, 0),
          (void*)address};
  return cudaSuccess;
}

int virtual_gpu_device_of(const void* address) {
  Lock lock;
  return block_of(address) ? block_of(address)->device : kPageable;
}

static cudaError_t device_write(cudaStream_t s, Work work) {
  ++virtual_gpu_counts.launches;
  if (open_operator()) ++open_operator()->launches;
  return enqueue(s, open_operator() ? nullptr : work);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t s) {
  return device_write(s, [=] { memset(to, value, size); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t s) {
  Lock lock;
  Work copy = [=] { memmove(to, from, size); };
  if (virtual_gpu_device_of(to) >= 0) {
    if (block_of(from) || open_operator()) return device_write(s, copy);
    return device_write(
        s, [=, staged = std::string((char*)from, size)] { memcpy(to, staged.data(), size); });
  }
  ++virtual_gpu_counts.launches;
  if (open_operator() && open_operator()->opaque) ++open_operator()->launches;
  TRY(enqueue(s, copy));
  if (!block_of(to) && !resolved(s)->capture) drain(resolved(s), -1);  // pageable memory
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t s) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, s);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, size, kind, 0));
  return cudaStreamSynchronize(0);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  return *(CUdeviceptr*)value = address, virtual_gpu_device_of((void*)address) != kPageable
                                             ? CUDA_SUCCESS
                                             : CUDA_ERROR_INVALID_VALUE;
}

// Virtual memory, for torch's expandable segments. A handle is a `Block`.
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  return *address = CUdeviceptr(pages(0, size, PROT_NONE)), CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* p, unsigned long long) {
  Lock lock;
  if (!has_room(p->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  machine().cards[p->location.id].used += size;
  return *handle = uintptr_t(new Block{size, p->location.id}), CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Lock lock;
  std::unique_ptr<Block> block((Block*)handle);
  return machine().cards[block->device].used -= block->size, CUDA_SUCCESS;
}
CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  Lock lock;
  return machine().blocks[pages((void*)address, size, PROT_READ | PROT_WRITE)] = *(Block*)handle,
                                                                  CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  Lock lock;
  return machine().blocks.erase(pages((void*)address, size, PROT_NONE)), CUDA_SUCCESS;
}

}  // extern "C"
