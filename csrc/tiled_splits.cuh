// Split-K in the tiled product: which segment each split belongs to, and the sum of the splits.
#pragma once

#include "matmul.cuh"

namespace safeq {

// For a transposed launch, whose segments all come with the total of splits and the same `partial`.
// Each gets one split, and each further one goes to the segment whose splits are then the longest.
inline Launch with_splits_dealt_out(Launch launch) {
  if (launch.count == 1) return launch;
  Matmul *const first = launch.segments, *const end = first + launch.count;
  const int total = first->splits;
  for (Matmul* p = first; p < end; ++p) p->splits = 1;
  for (int dealt = launch.count; dealt < total; ++dealt) {
    Matmul* longest = first;
    for (Matmul* p = first; p < end; ++p)
      if (p->weight.out_features * longest->splits > longest->weight.out_features * p->splits)
        longest = p;
    ++longest->splits;
  }
  float* partial = first->partial;
  for (Matmul* p = first; p < end; ++p) {
    p->out = p->partial = partial;  // a product that is not split writes to `out`
    p->out_dtype = Dtype::float32;
    partial += int64_t(p->splits) * p->rows * feature_count(*p);
  }
  return launch;
}

constexpr int kSumThreads = 256;

__host__ __device__ inline int64_t output_count(const Matmul& p) {
  return int64_t(p.rows) * feature_count(p);
}

// In a fixed order, so that results repeat.
template <int kWidth>
__device__ inline Vector<float, kWidth> sum_of_splits(const Matmul& p, int64_t at) {
  Vector<float, kWidth> sums = {};
#pragma unroll 8
  for (int split = 0; split < p.splits; ++split) {
    const auto part =
        *reinterpret_cast<const Vector<float, kWidth>*>(p.partial + split * output_count(p) + at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums.at[i] += part.at[i];
  }
  return sums;
}

template <int kWidth>
__global__ void __launch_bounds__(kSumThreads)
    sum_splits_kernel(const __grid_constant__ Segments all) {
  const Share share = all.share(blockIdx.x);
  const Matmul& p = all.segments[share.segment];
  await_previous_kernel();
  admit_next_kernel();
  const int64_t at = (int64_t(share.block) * kSumThreads + threadIdx.x) * kWidth;
  if (at >= output_count(p)) return;
  auto sums = sum_of_splits<kWidth>(p, at);
  if (all.activation != Activation::none) {
    const auto up = sum_of_splits<kWidth>(all.segments[1], at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      sums.at[i] = gated(sums.at[i], up.at[i], all.activation, p.out_dtype);
  }
  store<kWidth>(p.out, p.out_dtype, at, sums.at);
}

inline void sum_splits(const Launch& given, Stream stream) {
  int width = 4;
  for (int i = 0; i < given.count; ++i)
    if (output_count(given.segments[i]) % 4) width = 1;
  const Segments all(
      given, [&](const Matmul& p) { return ceil_div(output_count(p), width * kSumThreads); },
      given.activation != Activation::none);
  if (width == 4) launch<sum_splits_kernel<4>>(all.blocks(), kSumThreads, 0, stream, all);
  else launch<sum_splits_kernel<1>>(all.blocks(), kSumThreads, 0, stream, all);
}

}  // namespace safeq
