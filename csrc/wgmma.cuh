// Hopper's asynchronous product of 64 rows in registers with a tile in shared memory.
#pragma once

#include "ptx.cuh"

namespace safeq::wgmma {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kAvailable = true;
#else
constexpr bool kAvailable = false;
#endif

// Groups of products that may still run while the next one's operands are dequantized. Before CUDA
// 12.4 the compiler cannot prove that safe, and would make every single product wait for the last.
constexpr int kOverlapping = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204 ? 1 : 0;

// Rows of 128 bytes, swizzled in groups of eight rows that start on a multiple of 1024.
__device__ inline uint64_t describe(uint32_t address) {
  return uint64_t((address & 0x3FFFF) >> 4) | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

__device__ inline void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ inline void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ inline void await() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving reads of a sum above the wait for it.
template <int kCount>
__device__ inline void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

#define SAFEQ_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SAFEQ_16(i) SAFEQ_4(i), SAFEQ_4(i + 4), SAFEQ_4(i + 8), SAFEQ_4(i + 12)
#define SAFEQ_TO_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SAFEQ_TO_32 SAFEQ_TO_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SAFEQ_TO_64                                                  \
  SAFEQ_TO_32                                                        \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SAFEQ_TYPED(type, n, sums, inputs, ...)                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums \
               "}, " inputs ", 1, 1, 1, 0;"                                              \
               : __VA_ARGS__                                                             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define SAFEQ_WGMMA(n, ...)                                                    \
  if constexpr (kTokens == n) {                                                \
    if constexpr (std::is_same_v<T, half>) SAFEQ_TYPED("f16", n, __VA_ARGS__); \
    else SAFEQ_TYPED("bf16", n, __VA_ARGS__);                                  \
  }

// Each warp's `a` and `c` are laid out as for kTokens / 8 calls of mma.
template <class T, int kTokens>
__device__ inline void multiply(float (&c)[kTokens / 2], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kTokens == 32 || kTokens == 64 || kTokens == 128);
  SAFEQ_WGMMA(32, SAFEQ_TO_16, "{%16,%17,%18,%19}, %20", SAFEQ_16(0))
  SAFEQ_WGMMA(64, SAFEQ_TO_32, "{%32,%33,%34,%35}, %36", SAFEQ_16(0), SAFEQ_16(16))
  SAFEQ_WGMMA(128, SAFEQ_TO_64, "{%64,%65,%66,%67}, %68", SAFEQ_16(0), SAFEQ_16(16), SAFEQ_16(32),
              SAFEQ_16(48))
}

}  // namespace safeq::wgmma
