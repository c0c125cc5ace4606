// Values in memory and in AVX512 registers. Include it last: all code below it may use AVX512.
#pragma once

#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 suspects its own intrinsics
#include <immintrin.h>

#include <algorithm>
#include <type_traits>

#include "../api.h"

#pragma GCC target("bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")

namespace safeq {

enum class bfloat16 : uint16_t {};
enum class half : uint16_t {};

// Under some 10 µs of work, threads would mostly wait for each other. Decoding a weight costs about
// as much as multiplying it by four tokens.
inline bool worth_threads(const Weight& w, int tokens) {
  return int64_t(w.out_features) * w.in_features * (tokens + 4) >= 1 << 21;
}

// Up to 16 lanes.
inline __mmask16 first_lanes(int count) { return (1u << std::clamp(count, 0, 16)) - 1; }

// The lanes past `count` are zero.
template <class T>
inline __m512 load(const T* from, int count = 16) {
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps(first_lanes(count), from);
  const __m256i words = _mm256_maskz_loadu_epi16(first_lanes(count), from);
  if constexpr (std::is_same_v<T, half>) return _mm512_cvtph_ps(words);
  return __m512(_mm512_slli_epi32(_mm512_cvtepu16_epi32(words), 16));
}

template <class T>
inline __m256i round_to(__m512 values) {
  if constexpr (std::is_same_v<T, half>) return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  else return __m256i(_mm512_cvtneps_pbh(values));
}

template <class T>
inline __m512i round_both(__m512 low, __m512 high) {
  if constexpr (std::is_same_v<T, bfloat16>) return __m512i(_mm512_cvtne2ps_pbh(high, low));
  else return _mm512_inserti64x4(_mm512_castsi256_si512(round_to<T>(low)), round_to<T>(high), 1);
}

template <class T>
inline void store(T* to, __m512 values, int count = 16) {
  if constexpr (std::is_same_v<T, float>) _mm512_mask_storeu_ps(to, first_lanes(count), values);
  else _mm256_mask_storeu_epi16(to, first_lanes(count), round_to<T>(values));
}

// Calls `body` with `base` as a typed pointer.
template <class Void, class Body>
inline void with_type(Void* base, Dtype dtype, Body body) {
  void* address = const_cast<void*>(base);
  if (dtype == Dtype::float32) body(static_cast<float*>(address));
  else if (dtype == Dtype::bfloat16) body(static_cast<bfloat16*>(address));
  else body(static_cast<half*>(address));
}

}  // namespace safeq
