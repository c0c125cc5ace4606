// A warp's 32 features, in registers, times a tile of inputs in shared memory.
#pragma once

#include "wgmma.cuh"

namespace safeq {

// Unsigned rows let the compiler see that those eight apart share a permutation, which saves the
// mma path registers that it needs. The wgmma path was tuned with signed ones.
using SharedIndex = std::conditional_t<wgmma::kAvailable, int, uint32_t>;

// Rows of 16-byte chunks, permuted so that one chunk of eight successive rows covers all banks.
// With 128-byte rows this is the swizzle that wgmma expects:
//
//   row 0   0 1 2 3 4 5 6 7
//   row 1   1 0 3 2 5 4 7 6
//   row 2   2 3 0 1 6 7 4 5   and so on: chunk ^ row % 8
template <int kRowBytes>
__device__ inline SharedIndex swizzled(SharedIndex row, SharedIndex chunk) {
  constexpr int kChunks = kRowBytes / 16 < 8 ? kRowBytes / 16 : 8;
  return row * kRowBytes + (chunk ^ (row / (8 / kChunks) % kChunks)) * 16;
}

// For 32 inputs, half a row of the tile: [16 inputs][16 features][mma's four registers].
using Operands = uint32_t[2][2][4];

// The register of lane 4g + q for the i-th of its four features and inputs 8j + 2q and 8j + 2q + 1.
__device__ inline uint32_t& operand(Operands& operands, int i, int j) {
  return operands[j / 2][i / 2][i % 2 + j % 2 * 2];
}

// [16 features][8 tokens and mma's four registers]
template <int kTokens>
using TileSums = float[2][kTokens / 2];

// Between writing a tile of inputs and multiplying by it.
__device__ inline void publish_inputs() {
  if constexpr (wgmma::kAvailable) wgmma::publish_shared();
  __syncthreads();
}

// On Hopper it may return while this product is still running, but not the one before.
template <class T, int kTokens>
__device__ inline void multiply(TileSums<kTokens>& sums, const Operands& operands, uint32_t tile,
                                int half_row) {
  if constexpr (wgmma::kAvailable) {
    wgmma::begin();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma::multiply<T, kTokens>(sums[i % 2], operands[i / 2][i % 2],
                                  wgmma::describe(tile) + 4 * half_row + i / 2 * 2);
    wgmma::commit();
    wgmma::await<wgmma::kOverlapping>();
  } else {
    // A load is 16 tokens by 16 inputs, which four independent mma use up at once. With 8 tokens by
    // 32 inputs, the compiler keeps every load's second half for later, and spills.
    const int lane = threadIdx.x % 32, row = lane / 16 * 8 + lane % 8;
#pragma unroll
    for (int k = 0; k < 2; ++k)
#pragma unroll
      for (int n = 0; n < kTokens / 8; n += 2) {
        uint32_t b[4];
        load_matrices<false>(
            b, tile + n * 1024 + swizzled<128>(row, 4 * half_row + 2 * k + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          mma<T>(sums[i % 2] + 4 * (n + i / 2), operands[k][i % 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
      }
  }
}

template <int kTokens>
__device__ inline void finish_products(TileSums<kTokens>& sums) {
  if constexpr (wgmma::kAvailable) {
    wgmma::await<0>();
    wgmma::pin(sums[0]);
    wgmma::pin(sums[1]);
  }
}

}  // namespace safeq
