// A GPU's threads on a CPU. Blocks run one after another, and their threads are coroutines.
//
// Whatever the hardware leaves open goes against the kernel: shared memory starts as NaN, a warp
// runs as far ahead as the barriers let it, and asynchronous work ends as late as it may.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int kMostSharedBytes = 227 << 10;

// Throws if threads wait for each other in vain.
void run_grid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()>& kernel);

extern uint8_t* shared;  // the block's dynamic shared memory
void barrier();

// Waits for the warp's 32 lanes. One of them then calls `work` with each lane's `own`.
using Work = void (*)(void* const* lanes);
void with_warp(void* own, Work work);

// cp.async: the target is rubbish from `start_copy` until the wait that covers it.
void start_copy(void* to, const void* from);
void commit_copies();
void await_copies(int pending);

}  // namespace emulator
