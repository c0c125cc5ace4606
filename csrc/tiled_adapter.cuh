// The adapter's term in the tiled product: its ranks are more inputs, 32 at a time.
//
// They multiply in bfloat16, whose range small adapters need. Beside a float16 base each value is
// the sum of two bfloat16 terms, which is more than float16's precision. The rank is a multiple
// of 8, except with experts, whose factors are too large to pad.
#pragma once

#include "matmul.cuh"
#include "tiled_mma.cuh"

namespace safeq {

// Rounds two values to a pair, and leaves what the rounding lost in their place.
__device__ inline uint32_t take_pair(float* values) {
  const uint32_t pair = pack<bfloat16>(values[0], values[1]);
  values[0] -= __uint_as_float(pair << 16);
  values[1] -= __uint_as_float(pair & 0xFFFF0000);
  return pair;
}

// Lane 4g + q takes ranks 8q to 8q + 7 of both factors, and stores them where its operands expect
// them.
template <int kTerms, int kThreads, int kTokens, bool kGrouped>
__device__ inline void stage_xa(uint8_t* tile, const Matmul& p,
                                const RowTile<kTokens, kGrouped>& rows, int rank) {
  constexpr int kItems = kTokens * 4 / kThreads;
  auto row = [](int item) { return int(threadIdx.x / 4) + item * (kThreads / 4); };
  float xa[kItems][8] = {};
  if (rank < p.rank)
#pragma unroll(4 / kItems)
    for (int split = 0; split < p.xa_splits; ++split)
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        // Only experts come here with any number of rows.
        const std::conditional_t<kGrouped, int64_t, int> place =
            split * p.rows + rows.row(min(rows.first + row(item), rows.end - 1));
        const auto at = place * p.rank + rank;
        float share[8];
        if (kGrouped && p.rank % 8) {
#pragma unroll
          for (int j = 0; j < 8; ++j) share[j] = rank + j < p.rank ? p.xa[at + j] : 0.f;
        } else {
          load_as_floats<8>(share, p.xa, at);
        }
#pragma unroll
        for (int j = 0; j < 8; ++j) xa[item][j] += share[j];
      }
  __syncthreads();
#pragma unroll
  for (int item = 0; item < kItems; ++item)
#pragma unroll
    for (int chunk = 0; chunk < 4 * kTerms; ++chunk)
      reinterpret_cast<uint32_t*>(tile + swizzled<128>(row(item), chunk))[threadIdx.x % 4] =
          take_pair(xa[item] + chunk % 4 * 2);
  publish_inputs();
}

template <class T, class Stage, int kThreads, int kTokens, bool kGrouped>
__device__ inline void add_adapter(TileSums<kTokens>& sums, uint8_t* tile, const Matmul& p,
                                   const RowTile<kTokens, kGrouped>& rows, int warp_feature,
                                   int split) {
  constexpr int kTerms = std::is_same_v<T, half> ? 2 : 1;
  // The blocks that split a tile's inputs share out the ranks too.
  for (int first = 32 * split; first < p.rank; first += 32 * p.splits) {
    const int rank = first + threadIdx.x % 4 * 8;
    float up[4][8];
    // Past the last rank it repeats earlier ones, and `xa` is zero.
    Stage::load_up(up, p, rows, warp_feature, kGrouped ? rank : min(rank, p.rank - 8));
    stage_xa<kTerms, kThreads>(tile, p, rows, rank);
    Operands operands[kTerms];
#pragma unroll
    for (int i = 0; i < 16 * kTerms; ++i)
      operand(operands[i / 16], i % 16 / 4, i % 4) = take_pair(up[i % 16 / 4] + i % 4 * 2);
    multiply<bfloat16, kTokens>(sums, operands[0], shared_address(tile), 0);
    if constexpr (kTerms == 2) {
      multiply<bfloat16, kTokens>(sums, operands[0], shared_address(tile), 1);
      multiply<bfloat16, kTokens>(sums, operands[1], shared_address(tile), 0);
    }
    finish_products<kTokens>(sums);
  }
}

}  // namespace safeq
