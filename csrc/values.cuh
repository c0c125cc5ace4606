// Floating-point values in memory and in registers.
#pragma once

#include "api.h"
#include "ptx.cuh"

namespace safeq {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
};

template <class To, class From>
__device__ inline To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// Two 16-bit values in one register.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>;

template <class T>
__device__ inline uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, half>) return bits_as<uint32_t>(__floats2half2_rn(low, high));
  else return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <class T>
__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return bits_as<uint32_t>(__hmul2(bits_as<Pair<T>>(a), bits_as<Pair<T>>(b)));
}

template <class T, int kCount>
__device__ inline void store_as(void* base, int64_t index, const float* values) {
  Vector<T, kCount> rounded;
  if constexpr (sizeof(T) == 2 && kCount % 2 == 0) {
    Vector<uint32_t, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pairs.at[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<decltype(pairs)*>(static_cast<T*>(base) + index) = pairs;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) rounded.at[i] = T(values[i]);
    *reinterpret_cast<decltype(rounded)*>(static_cast<T*>(base) + index) = rounded;
  }
}

// `index` is a multiple of kCount.
template <int kCount>
__device__ inline void store(void* base, Dtype dtype, int64_t index, const float* values) {
  if (dtype == Dtype::bfloat16) store_as<bfloat16, kCount>(base, index, values);
  else if (dtype == Dtype::float16) store_as<half, kCount>(base, index, values);
  else store_as<float, kCount>(base, index, values);
}

// `index` is a multiple of kCount.
template <int kCount, class T>
__device__ inline void load_as_floats(float* values, const T* base, int64_t index) {
  const auto loaded = *reinterpret_cast<const Vector<T, kCount>*>(base + index);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = loaded.at[i];
}

// Calls `body` with `base` as a typed pointer, so that a run of loads shares one branch.
template <class Body>
__device__ inline void with_type(const void* base, Dtype dtype, Body body) {
  if (dtype == Dtype::float32) body(static_cast<const float*>(base));
  else if (dtype == Dtype::bfloat16) body(static_cast<const bfloat16*>(base));
  else body(static_cast<const half*>(base));
}

}  // namespace safeq
