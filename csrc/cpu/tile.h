// The innermost loops: four features by up to six tokens, whose sums fill 24 of the 32 registers.
#pragma once

#include "operands.h"

namespace safeq {

constexpr int kTokens = 6;

template <class T>
inline __m512 add_products(__m512 sums, __m512i a, __m512i b) {
  if constexpr (std::is_same_v<T, float>) return _mm512_fmadd_ps(__m512(a), __m512(b), sums);
  else return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}

// Each vector's sum.
inline __m128 add_lanes(const __m512 (&v)[kFeatures]) {
  const __m512 ab = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
  const __m512 cd = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
  const __m512 sums = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
  const __m256 halves = _mm512_castps512_ps256(sums) + _mm512_extractf32x8_ps(sums, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// totals[token][feature] += x[token] weights[feature], for the first kCount or fewer tokens.
template <int kCount = kTokens, class T, class Weights>
[[gnu::flatten]] void multiply_tile(const Weights weights, Rows<T> x, int tokens, int depth,
                                    Rows<float> totals) {
  if constexpr (kCount > 1)
    if (tokens < kCount) return multiply_tile<kCount - 1>(weights, x, tokens, depth, totals);
  constexpr int kVectors = Weights::kVectors;
  __m512 sums[kCount][kFeatures];
#pragma GCC unroll 24
  for (int i = 0; i < kCount * kFeatures; ++i)
    sums[i / kFeatures][i % kFeatures] = _mm512_setzero_ps();
  for (int64_t step = 0; step < depth / kLanes<T> / kVectors; ++step)
#pragma GCC unroll 16
    for (int i = 0; i < kFeatures * kVectors; ++i) {
      const int f = i / kVectors, v = i % kVectors;
      const __m512i row = weights.vector(f, step, v);
#pragma GCC unroll 6
      for (int t = 0; t < kCount; ++t)
        sums[t][f] = add_products<T>(sums[t][f], row, x.vector(t, step * kVectors + v, 0));
    }
#pragma GCC unroll 6
  for (int t = 0; t < kCount; ++t)
    _mm_store_ps(totals[t], _mm_load_ps(totals[t]) + add_lanes(sums[t]));
}

// Keeps decoded weights, for more tokens than one tile has.
template <class T, class Weights>
[[gnu::flatten]] void unpack(const Weights weights, int depth, Rows<T> panel) {
  for (int f = 0; f < kFeatures; ++f)
    for (int64_t step = 0; step < depth / kStep; ++step) {
      __m512i
          vectors[Weights::kVectors];  // all first: after a store, the scale would be read again
#pragma GCC unroll 4
      for (int v = 0; v < Weights::kVectors; ++v) vectors[v] = weights.vector(f, step, v);
#pragma GCC unroll 4
      for (int v = 0; v < Weights::kVectors; ++v)
        _mm512_store_si512(panel[f] + step * kStep + v * kLanes<T>, vectors[v]);
    }
}

}  // namespace safeq
