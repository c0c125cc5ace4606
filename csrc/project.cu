// xa = scaling * x A^T. From Hopper on it runs beside the product that needs it at its end.
#include <algorithm>

#include "launch.cuh"
#include "matmul.cuh"

namespace safeq {
namespace {

constexpr int kWarps = 8, kRanks = 16;
constexpr int kPrefetchBlocks = 96;  // that only prefetch, as a few rows leave the device idle
constexpr int kChunk = 32;           // inputs that a warp takes at once, eight to a lane

// In this order, so that the product may read x as soon as it starts.
__device__ inline void await_then_admit() {
  await_previous_kernel();
  admit_next_kernel();
}

// A block sums one split of the inputs for 16 ranks of one segment and 8 * kOctets tokens.
template <class T, class AdapterT, int kOctets, bool kGrouped>
__global__ void __launch_bounds__(32 * kWarps)
    project_kernel(const __grid_constant__ Segments all) {
  __shared__ float partial[kWarps][kOctets * 8][kRanks + 4];
  const Share share = all.share<kGrouped>(blockIdx.y);
  const Matmul& p = all.segments[share.segment];
  const int k = p.weight.in_features, warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4,
            q = threadIdx.x % 4;
  if constexpr (kGrouped) await_then_admit();  // the routing says which A to read
  const RowTile<8 * kOctets, kGrouped> rows(p, blockIdx.x);
  const int first_rank = share.block * kRanks, split = blockIdx.z;
  if constexpr (kGrouped) {
    if (rows.empty()) return;
    if (!rows.has_expert())
      return rows.clear(p.xa + int64_t(split) * p.rows * p.rank, Dtype::float32, p.rank, first_rank,
                        kRanks);
  } else if (split >= p.xa_splits) {
    const int layer = gridDim.x * gridDim.y;
#pragma unroll 1
    for (int i = 0; i < all.count; ++i)
      prefetch_weights(all.segments[i].weight,
                       (split - p.xa_splits) * layer + blockIdx.y * gridDim.x + blockIdx.x,
                       (gridDim.z - p.xa_splits) * layer);
    return;
  }

  const AdapterT* a[2];
  const T* x[kOctets];
#pragma unroll
  for (int h = 0; h < 2; ++h)
    a[h] = static_cast<const AdapterT*>(p.A) +
           int64_t(rows.expert * p.rank + min(first_rank + 8 * h + g, p.rank - 1)) * k + 8 * q;
#pragma unroll
  for (int n = 0; n < kOctets; ++n)
    x[n] = static_cast<const T*>(p.x) +
           int64_t(rows.x_row(min(rows.first + 8 * n + g, rows.end - 1))) * k + 8 * q;
  const int first = (split * kWarps + warp) * kChunk, stride = p.xa_splits * kWarps * kChunk;
  if constexpr (!kGrouped) {
    if (!blockIdx.x)
#pragma unroll 1
      for (int at = first; at < k; at += stride)
        prefetch_to_l2(a[0] + at), prefetch_to_l2(a[1] + at);
    await_then_admit();
  }

  float sums[kOctets][4] = {};
#pragma unroll 4
  for (int at = first; at < k; at += stride) {
    const auto upper = *reinterpret_cast<const Vector<AdapterT, 8>*>(a[0] + at);
    const auto lower = *reinterpret_cast<const Vector<AdapterT, 8>*>(a[1] + at);
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      const auto inputs = *reinterpret_cast<const Vector<T, 8>*>(x[n] + at);
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        const uint32_t operand[4] = {to_tf32(upper.at[j]), to_tf32(lower.at[j]),
                                     to_tf32(upper.at[j + 1]), to_tf32(lower.at[j + 1])};
        mma<float>(sums[n], operand, __float_as_uint(inputs.at[j]),
                   __float_as_uint(inputs.at[j + 1]));
      }
    }
  }

#pragma unroll
  for (int n = 0; n < kOctets; ++n)
#pragma unroll
    for (int i = 0; i < 4; ++i) partial[warp][8 * n + 2 * q + i % 2][g + i / 2 * 8] = sums[n][i];
  __syncthreads();
  for (int i = threadIdx.x; i < kOctets * 8 * kRanks; i += 32 * kWarps) {
    const int token = rows.first + i / kRanks, rank = first_rank + i % kRanks;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += partial[w][i / kRanks][i % kRanks];
    if (token < rows.end && rank < p.rank)
      p.xa[(int64_t(split) * p.rows + rows.row(token)) * p.rank + rank] = sum * p.scaling;
  }
}

template <class T, class AdapterT, int kOctets, bool kGrouped>
void launch_project(const Segments& all, Stream stream) {
  const Matmul& p = all.segments[0];
  dim3 grid(RowTile<8 * kOctets, kGrouped>::count(p), all.blocks(), p.xa_splits);
  if (!kGrouped && p.rows <= 16) grid.z += ceil_div(kPrefetchBlocks, grid.x * grid.y);
  launch<project_kernel<T, AdapterT, kOctets, kGrouped>>(grid, 32 * kWarps, 0, stream, all);
}

}  // namespace

void project(const Launch& launch, Stream stream) {
  const Segments all(launch, [](const Matmul& p) { return ceil_div(p.rank, kRanks); });
  // Only a segment that has an adapter knows the factors' dtype.
  const Matmul& p = *std::find_if(launch.segments, launch.segments + launch.count - 1,
                                  [](const Matmul& p) { return p.rank > 0; });
  for_16_bit_dtype(p.x_dtype, [&](auto x_zero) {
    for_dtype(p.adapter_dtype, [&](auto adapter_zero) {
      using T = decltype(x_zero);
      using AdapterT = decltype(adapter_zero);
      // The product's tile alone decides for experts, so that its self-test covers this kernel too.
      if (p.groups.count && p.tile.tokens <= 16) launch_project<T, AdapterT, 1, true>(all, stream);
      else if (p.groups.count) launch_project<T, AdapterT, 4, true>(all, stream);
      else if (p.rows <= 64) launch_project<T, AdapterT, 1, false>(all, stream);
      else launch_project<T, AdapterT, 4, false>(all, stream);
    });
  });
}

}  // namespace safeq
