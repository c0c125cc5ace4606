// Stands in for csrc/ptx.cuh.
#pragma once

#include "cuda_runtime.h"
#include "tensor_cores.h"

namespace safeq {

using bfloat16 = __nv_bfloat16;
using emulator::commit_copies;

template <class T>
constexpr emulator::Element kElement = std::is_same_v<T, float>  ? emulator::Element::tf32
                                       : std::is_same_v<T, half> ? emulator::Element::float16
                                                                 : emulator::Element::bfloat16;

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const uint8_t*>(pointer) - emulator::shared;
}

inline uint32_t load_shared_constant(uint32_t address) {
  return *reinterpret_cast<const uint32_t*>(emulator::shared + address);
}

inline int afresh(int value) { return value; }
inline uint4 load_streaming(const void* pointer) { return *static_cast<const uint4*>(pointer); }
inline void prefetch_to_l2(const void*) {}

inline void copy_async(uint32_t to, const void* from, bool wanted) {
  if (wanted) emulator::start_copy(emulator::shared + to, from);
}

template <int kPending>
void await_copies() {
  emulator::await_copies(kPending);
}

template <bool kTransposed>
void load_matrices(uint32_t (&r)[4], uint32_t address) {
  emulator::load_matrices(r, emulator::shared + address, kTransposed);
}

template <class T>
void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(kElement<T>, c, a, b0, b1);
}

inline uint32_t to_tf32(float value) {
  return std::isnan(value) ? 0x7FFFE000 : (__float_as_uint(value) + 0x1000) & ~0x1FFFu;
}

// Kernels never overlap here.
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}

}  // namespace safeq
