// What the two product kernels share: their place in the stream, the adapter and the bias.
#pragma once

#include "formats.cuh"

namespace safeq {

constexpr int kMostLowParts = 4;

// Asks the L2 for the start of every row while the kernel ahead finishes.
__device__ inline void prefetch_weights(const Product& p, int block, int blocks) {
  const int row_bytes = p.weight.in_features * p.weight.bits / 8, line = threadIdx.x % 8;
  if (line < p.prefetch && line * 128 < row_bytes)
#pragma unroll 1
    for (int row = (block * blockDim.x + threadIdx.x) / 8; row < p.weight.out_features; row += blocks * blockDim.x / 8)
      prefetch_to_l2(p.weight.data + int64_t(row) * row_bytes + line * 128);
}

// If `project` is the kernel ahead, it has already waited for x, and only `low` is outstanding.
__device__ inline void await_inputs(const Product& p) {
  if (!p.projects) await_previous_kernel();
  admit_next_kernel();
}

__device__ inline void await_low(const Product& p) {
  if (p.projects) await_previous_kernel();
}

__device__ inline int feature_count(const Product& p) {
  return p.transposed ? p.weight.in_features : p.weight.out_features;
}

// Zero past the last token or rank.
__device__ inline uint32_t load_low(const Product& p, int token, int rank) {
  const uint32_t first = token * p.rank + rank, stride = p.rows * p.rank;
  const int parts = token < p.rows && rank < p.rank ? p.low_parts : 0;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kMostLowParts; ++i) sum += i < parts ? __ldcg(p.low + (first + i * stride)) : 0.f;
  return to_tf32(sum);
}

// mma's left operand from the matrix that takes `low` to the features: two features, ranks
// `rank` and `rank + 4`. Past the matrix's edge it repeats the edge.
template <bool kTransposed, class AdapterT>
__device__ inline void load_up(uint32_t (&operand)[4], const Product& p, const AdapterT* up, int upper,
                               int lower, int rank) {
  const int features = kTransposed ? p.weight.in_features : p.weight.out_features;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t feature = min(i % 2 ? lower : upper, features - 1), j = min(rank + i / 2 * 4, p.rank - 1);
    operand[i] = to_tf32(up[kTransposed ? j * features + feature : feature * p.rank + j]);
  }
}

__device__ inline float load_bias(const Product& p, int feature) {
  float value = 0;
  if (p.bias && feature < feature_count(p))
    with_type(p.bias, p.bias_dtype, [&](auto bias) { value = bias[feature]; });
  return value;
}

}  // namespace safeq
