#include "machine.h"

#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

// The most that a launch has asked for since a test reset it.
[[gnu::visibility("default")]] size_t largest_shared_bytes;

// x86-64. swapcontext would make a system call each time.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
  .text
  .hidden switch_stack
switch_stack:
  .irp r, rbx, rbp, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbp, rbx
  pop %\r
  .endr
  ret
)");

namespace emulator {

uint8_t* shared;

namespace {

constexpr int kStackWords = 8200;

struct Copy {
  void* to;
  const void* from;
  int group;
};

struct Thread {
  enum { running, at_warp, at_barrier, done } state;
  void* stack_pointer;
  std::deque<Copy> copies;
  int groups;
  std::unique_ptr<void*[]> stack{new void*[kStackWords]};
};

struct Warp {
  void* lanes[32];
  Work work;
};

std::vector<Thread> threads;
Warp warp;  // the one that is running
void* scheduler;
const std::function<void()>* body;

void yield(decltype(Thread::state) state) {
  threads[threadIdx.x].state = state;
  switch_stack(&threads[threadIdx.x].stack_pointer, scheduler);
}

void enter() {
  (*body)();
  yield(Thread::done);
}

// Until each lane has ended or reached a barrier.
void run_warp(int first) {
  for (;;) {
    int waiting = 0;
    for (int i = first; i < first + 32; ++i) {
      if (threads[i].state == Thread::done) continue;
      threadIdx.x = i;
      switch_stack(&scheduler, threads[i].stack_pointer);
      waiting += threads[i].state == Thread::at_warp;
    }
    if (!waiting) return;
    if (waiting < 32)
      throw std::runtime_error("only part of a warp reached an instruction for all");
    warp.work(warp.lanes);
  }
}

void run_block(int count, bool backwards) {
  for (int i = 0; i < count; ++i) {
    Thread& thread = threads[i];
    thread.state = Thread::running, thread.groups = 0, thread.copies.clear();
    thread.stack[kStackWords - 2] = reinterpret_cast<void*>(enter);
    thread.stack_pointer = &thread.stack[kStackWords - 8];
  }
  for (bool waiting = true; waiting;) {
    for (int i = 0; i < count; i += 32) run_warp(backwards ? count - 32 - i : i);
    waiting = false;
    for (int i = 0; i < count; ++i) waiting |= threads[i].state == Thread::at_barrier;
  }
}

}  // namespace

void run_grid(dim3 grid, int count, size_t shared_bytes, const std::function<void()>& kernel) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || count % 32 ||
      shared_bytes > kMostSharedBytes)
    throw std::runtime_error("invalid launch configuration");
  largest_shared_bytes = std::max(largest_shared_bytes, shared_bytes);
  if (threads.size() < size_t(count)) threads.resize(count);
  void* memory = nullptr;  // of exactly this size, for AddressSanitizer
  if (posix_memalign(&memory, 1024, shared_bytes)) throw std::bad_alloc();
  const std::unique_ptr<void, decltype(&free)> owner(memory, free);
  shared = static_cast<uint8_t*>(memory), body = &kernel, gridDim = grid, blockDim = dim3(count);
  bool backwards = false;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
        memset(shared, 0xFF, shared_bytes);
        run_block(count, backwards = !backwards);
      }
}

void barrier() { yield(Thread::at_barrier); }

void with_warp(void* own, Work work) {
  warp.lanes[threadIdx.x % 32] = own, warp.work = work;
  yield(Thread::at_warp);
}

void start_copy(void* to, const void* from) {
  Thread& thread = threads[threadIdx.x];
  memset(to, 0xFF, 16);
  thread.copies.push_back({to, from, thread.groups});
}

void commit_copies() { ++threads[threadIdx.x].groups; }

void await_copies(int pending) {
  Thread& thread = threads[threadIdx.x];
  for (auto& copies = thread.copies; !copies.empty() && copies[0].group < thread.groups - pending;
       copies.pop_front())
    *static_cast<uint4*>(copies[0].to) = *static_cast<const uint4*>(copies[0].from);
}

}  // namespace emulator
