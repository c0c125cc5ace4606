// Inline PTX that every supported architecture has, or can do without.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace safeq {

using bfloat16 = __nv_bfloat16;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// For tables that never change once written: the compiler may move this load freely.
__device__ inline uint32_t load_shared_constant(uint32_t address) {
  uint32_t value;
  asm("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(address));
  return value;
}

// The same value, but the compiler does not know it. What follows from it is computed again here,
// and not kept in registers from earlier.
__device__ inline int afresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Weights are read once, so they leave the L1 to the activations.
__device__ inline uint4 load_streaming(const void* pointer) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(pointer));
  return v;
}

__device__ inline void prefetch_to_l2(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

__device__ inline void copy_async(uint32_t to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; "
      "}" ::"r"(to),
      "l"(from), "r"(int(wanted))
      : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit values; lane i names row i % 8 of matrix i / 8.
template <bool kTransposed>
__device__ inline void load_matrices(uint32_t (&r)[4], uint32_t address) {
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
}

// c[16 x 8] += a[16 x k] b[k x 8]. The kernels put features in a's rows and tokens in b's columns.
// T is a 16-bit type (k = 16) or float, which stands for TF32 (k = 8). Each operand is spread over
// the warp in fragments, of which lane 4g + q (g < 8, q < 4) holds:
//
//                     inputs 2q, 2q + 1   inputs 2q + 8, 2q + 9      token 2q   token 2q + 1
//   feature g               a[0]                  a[2]                 c[0]         c[1]
//   feature g + 8           a[1]                  a[3]                 c[2]         c[3]
//   token g                 b0                    b1
//
// In TF32 a register is one value, and the two columns of inputs are q and q + 4.
template <class T>
__device__ inline void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define SAFEQ_MMA(shape, type)                                \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type \
      ".f32 "                                                 \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) SAFEQ_MMA("m16n8k8", "tf32");
  else if constexpr (std::is_same_v<T, half>) SAFEQ_MMA("m16n8k16", "f16");
  else SAFEQ_MMA("m16n8k16", "bf16");
#undef SAFEQ_MMA
}

// Adapters multiply in TF32: float16's precision with float32's range.
__device__ inline uint32_t to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// Programmatic dependent launch: from Hopper on, a kernel starts before the one ahead of it in the
// stream has finished. It may touch global memory only after this call.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace safeq
