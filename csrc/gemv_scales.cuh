// The scales of the few features that a block of the GEMV kernel owns.
#pragma once

#include "formats.cuh"

namespace safeq {

// A row's scales often span a multiple of 128 bytes; the gaps keep eight rows on eight banks.
__host__ __device__ constexpr uint32_t padded(uint32_t scale) { return scale + scale / 64 * 4; }

// After `request` and `finish`, `pair(i, input)` is the scale of lane 4g + q's row 8i + g, twice.
template <class T, int kBits, int kRows, int kThreads>
struct Scales;

// Dequantized once, into shared memory.
template <class T, int kRows, int kThreads>
struct Scales<T, 4, kRows, kThreads> {
  static constexpr int kRuns = 4;
  const Weight& w;
  T* shared;
  uint32_t first, count;  // whole runs of four
  uint32_t lane_start;    // in weights from the first scale's block: blocks may straddle rows
  ScaleLoads<4, kRuns, 4> loads;

  __host__ static size_t shared_bytes(const Weight& w) {
    return padded((8 * kRows * w.in_features >> w.block_shift) + 12) * sizeof(T);
  }

  __device__ Scales(const Weight& w, void* shared, int expert, int first_feature, int features)
      : w(w), shared(static_cast<T*>(shared)) {
    const int64_t start = int64_t(stack_row(w, expert, first_feature)) * w.in_features;
    const uint32_t lead = uint32_t(start) & ((4 << w.block_shift) - 1);
    first = (start - lead) >> w.block_shift;
    count = (((lead + features * w.in_features - 1) >> w.block_shift) | 3) + 1;
    lane_start = lead + threadIdx.x % 32 / 4 * w.in_features;
    const int shift = w.nested_shift < 0 ? 2 : 0;
    if (threadIdx.x * 128 < count << shift)
      prefetch_to_l2(static_cast<const char*>(w.scales) + (uint64_t(first) << shift) +
                     threadIdx.x * 128);
  }

  __device__ void request(uint32_t at = 4 * threadIdx.x) {
    loads.request(w, [&](int i) { return first + min(at + 4 * i * kThreads, count - 4); });
  }

  __device__ void finish(const float* tables) {
    __syncthreads();
    for (uint32_t at = 4 * threadIdx.x; at < count;) {
      loads.dequantize(w, tables);
#pragma unroll
      for (int i = 0; i < kRuns; ++i, at += 4 * kThreads)
        if (at < count) store_as<T, 4>(shared, padded(at), loads.values[i].at);
      if (at < count) request(at);
    }
    __syncthreads();
  }

  __device__ uint32_t pair(int i, int input) const {
    return bits_as<uint16_t>(
               shared[padded((lane_start + 8 * i * w.in_features + input) >> w.block_shift)]) *
           0x10001u;
  }
};

// One a row, so they stay in registers.
template <class T, int kRows, int kThreads>
struct Scales<T, 8, kRows, kThreads> {
  const Weight& w;
  int expert, lane_feature;
  ScaleLoads<8, kRows> loads;
  uint32_t pairs[kRows];

  __host__ static size_t shared_bytes(const Weight&) { return 0; }

  __device__ Scales(const Weight& w, void*, int expert, int first_feature, int)
      : w(w), expert(expert), lane_feature(first_feature + threadIdx.x % 32 / 4) {}

  __device__ void request() {
    loads.request(w, [&](int i) {
      return stack_row(w, expert, min(lane_feature + 8 * i, w.out_features - 1));
    });
  }

  __device__ void finish(const float*) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float scale = loads.values[i].at[0] * Dequantizer<T, 8, kThreads>::kScaleFactor;
      pairs[i] = pack<T>(scale, scale);
    }
  }

  __device__ uint32_t pair(int i, int) const { return pairs[i]; }
};

}  // namespace safeq
