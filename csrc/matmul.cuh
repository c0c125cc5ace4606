// What the two product kernels share: their place in the stream, the adapter and the bias.
#pragma once

#include "formats.cuh"
#include "row_tile.cuh"
#include "segments.cuh"

namespace safeq {

// Asks the L2 for the first few megabytes that the product will read, the start of every row,
// while the kernel ahead finishes.
__device__ inline void prefetch_weights(const Weight& w, int block, int blocks) {
  const int row_bytes = w.in_features / 8 * w.bits, line = threadIdx.x % 8;
  if (line * 128 < row_bytes && (line + 1) * w.out_features <= 1 << 15)
#pragma unroll 1
    for (int row = (block * blockDim.x + threadIdx.x) / 8; row < w.out_features;
         row += blocks * blockDim.x / 8)
      prefetch_to_l2(w.data + int64_t(row) * row_bytes + line * 128);
}

// If `project` is the kernel ahead, it has already waited for x, and only `xa` is outstanding.
__device__ inline void await_inputs(const Matmul& p) {
  if (!p.projects) await_previous_kernel();
  admit_next_kernel();
}

__device__ inline void await_xa(const Matmul& p) {
  if (p.projects) await_previous_kernel();
}

__host__ __device__ inline int feature_count(const Matmul& p) {
  return p.transposed ? p.weight.in_features : p.weight.out_features;
}

// Whether a block of a grouped product has nothing to multiply: it has no rows, or they have no
// expert and are now zeros in `out`.
template <int kTokens>
__device__ inline bool skip_unrouted(const RowTile<kTokens, true>& rows, const Matmul& p,
                                     void* out, Dtype dtype, int first_feature, int features) {
  if (rows.empty()) return true;
  if (rows.has_expert()) return false;
  await_xa(p);  // or the product could end before `project` has
  rows.clear(out, dtype, feature_count(p), first_feature, features);
  return true;
}

__device__ inline int adapter_bytes(const Matmul& p) {
  return p.adapter_dtype == Dtype::float32 ? 4 : 2;
}

// The rows of B for `features` features, or as much of them as there are threads to ask.
__device__ inline void prefetch_b(const Matmul& p, int first_feature, int features) {
  const int row_bytes = p.rank * adapter_bytes(p);
  if (threadIdx.x * 128 < features * row_bytes)
    prefetch_to_l2(static_cast<const char*>(p.B) + int64_t(first_feature) * row_bytes +
                   threadIdx.x * 128);
}

template <class T>
__device__ inline float load_expert_b(const T* B, const Groups& groups, int expert, int feature,
                                      int rank) {
  return B[expert * groups.b_expert_stride + feature * groups.b_feature_stride +
           rank * groups.b_rank_stride];
}

__device__ inline float load_bias(const Matmul& p, int expert, int feature) {
  float value = 0;
  if (p.bias && feature < feature_count(p))
    with_type(p.bias, p.bias_dtype,
              [&](auto bias) { value = bias[expert * feature_count(p) + feature]; });
  return value;
}

}  // namespace safeq
