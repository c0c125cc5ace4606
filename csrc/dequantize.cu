// The dense weight, bit for bit as bitsandbytes computes it.
#include "formats.cuh"
#include "launch.cuh"

namespace safeq {
namespace {

constexpr int kThreads = 256;
constexpr int kGroup = 8;   // consecutive weights that a thread stores at once
constexpr int kGroups = 4;  // groups a thread, so that enough loads are in flight

__device__ inline int64_t group_start(int i) {
  return ((int64_t(blockIdx.x) * kGroups + i) * kThreads + threadIdx.x) * kGroup;
}

template <class T>
__device__ inline void store_group(T* out, int64_t start, int64_t count,
                                   const float (&values)[kGroup]) {
  if (start + kGroup <= count) return store_as<T, kGroup>(out, start, values);
#pragma unroll
  for (int j = 0; j < kGroup; ++j)
    if (start + j < count) out[start + j] = T(values[j]);
}

// Rows are not padded, so the weight is one flat run whatever its shape.
template <class T>
__global__ void __launch_bounds__(kThreads) dequantize_4bit_kernel(Weight w, T* out) {
  await_previous_kernel();
  const int64_t count = int64_t(w.out_features) * w.in_features;
  const float code = w.tables[threadIdx.x % 16];
  uint32_t words[kGroups];
  ScaleLoads<4, kGroups> scales;
  scales.request(w, [&](int i) { return min(group_start(i), count - 1) >> w.block_shift; });
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    const int64_t start = group_start(i);
    words[i] = 0;
    if (start + kGroup <= count) words[i] = *reinterpret_cast<const uint32_t*>(w.data + start / 2);
    else
      for (int j = 0; start + j < count; j += 2)
        words[i] |= uint32_t(w.data[(start + j) / 2]) << 4 * j;
  }
  scales.dequantize(w, w.tables);
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    const float scale = scales.values[i].at[0];
    float values[kGroup];
#pragma unroll
    for (int j = 0; j < kGroup; ++j) values[j] = exact_4bit(code, words[i], j, scale);
    store_group(out, group_start(i), count, values);
  }
}

__device__ inline int64_t int8_offset(const Weight& w, int64_t r, int c) {
  const int64_t n = w.out_features, panel = c / 32 * 32, inner = c % 32;
  switch (w.layout) {
    case Layout::row:
      return r * w.in_features + c;
    case Layout::col32:
      return panel * n + 32 * r + inner;
    case Layout::col_turing:
      return panel * ((n + 7) & ~7) + 256 * (r >> 3) + 128 * (r & 1) + 16 * (inner >> 2) +
             2 * (r & 6) + (c & 3);
    default:
      return panel * ((n + 31) & ~31) + 1024 * (r >> 5) + 128 * (r & 6) + 8 * (r & 24) +
             32 * (r & 1) + inner;
  }
}

// For rows of whole groups. Four weights lie together in every layout.
template <class T, bool kTiled>
__global__ void __launch_bounds__(kThreads) dequantize_int8_kernel(Weight w, T* out) {
  await_previous_kernel();
  const int64_t count = int64_t(w.out_features) * w.in_features;
  Vector<int8_t, 4> bytes[kGroups][2];
  float scales[kGroups];
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    // 32-bit division is several times faster, and a count of groups fits.
    const uint32_t group = min(group_start(i), count - kGroup) / kGroup,
                   groups_in_row = w.in_features / kGroup;
    const int row = group / groups_in_row, column = group % groups_in_row * kGroup;
    scales[i] = static_cast<const float*>(w.scales)[row];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t at =
          kTiled ? int8_offset(w, row, column + 4 * h) : int64_t(group) * kGroup + 4 * h;
      bytes[i][h] = *reinterpret_cast<const Vector<int8_t, 4>*>(w.data + at);
    }
  }
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    float values[kGroup];
#pragma unroll
    for (int j = 0; j < kGroup; ++j) values[j] = exact_int8(bytes[i][j / 4].at[j % 4], scales[i]);
    store_group(out, group_start(i), count, values);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) dequantize_ragged_int8_kernel(Weight w, T* out) {
  await_previous_kernel();
  const int row = blockIdx.x;
  const float scale = static_cast<const float*>(w.scales)[row];
  for (int column = threadIdx.x; column < w.in_features; column += kThreads)
    out[int64_t(row) * w.in_features + column] =
        T(exact_int8(w.data[int8_offset(w, row, column)], scale));
}

}  // namespace

void dequantize(const Weight& w, void* out, Dtype dtype, Stream stream) {
  const int blocks = ceil_div(int64_t(w.out_features) * w.in_features, kThreads * kGroups * kGroup);
  for_dtype(dtype, [&](auto zero) {
    using T = decltype(zero);
    T* typed = static_cast<T*>(out);
    if (w.bits == 4) launch<dequantize_4bit_kernel<T>>(blocks, kThreads, 0, stream, w, typed);
    else if (w.in_features % kGroup)
      launch<dequantize_ragged_int8_kernel<T>>(w.out_features, kThreads, 0, stream, w, typed);
    else if (w.layout == Layout::row)
      launch<dequantize_int8_kernel<T, false>>(blocks, kThreads, 0, stream, w, typed);
    else launch<dequantize_int8_kernel<T, true>>(blocks, kThreads, 0, stream, w, typed);
  });
}

int compiled_architecture() {
  cudaFuncAttributes attributes;
  require(cudaFuncGetAttributes(&attributes, dequantize_4bit_kernel<float>));
  return attributes.ptxVersion;
}

int built_version() { return CUDART_VERSION; }

int driver_version() {
  int version;
  require(cudaDriverGetVersion(&version));
  return version;
}

}  // namespace safeq
