// The innermost loops, whose sums stay in registers: kFeatures vectors for each of a few tokens.
#pragma once

#include "values.h"

namespace safeq {
namespace {

// For x W^T. The lanes run along the sum, so a vector of sums ends as one output.
template <class T>
struct AlongLanes {
  using Value = T;
  static constexpr int kOutputs = kFeatures;
  Rows<T> x;

  Vector vector(int token, int64_t i) const { return x.vector(token, i); }
  static void add_to(float* totals, const Floats (&sums)[kFeatures]) {
    _mm_store_ps(totals, _mm_load_ps(totals) + add_lanes(sums));
  }
};

// For x W. Each lane is an output, and all of them meet one input (two in bfloat16) at a time.
template <class T>
struct AcrossLanes {
  using Value = T;
  static constexpr int kOutputs = kFeatures * kFloats;
  Rows<T> x;

  Vector vector(int token, int64_t i) const { return broadcast(x[token] + i * (4 / sizeof(T))); }
  static void add_to(float* totals, const Floats (&sums)[kFeatures]) {
#pragma GCC unroll 4
    for (int f = 0; f < kFeatures; ++f) reinterpret_cast<Floats*>(totals)[f] += sums[f];
  }
};

// Adds the products of `length` vectors of each to the totals, for kCount tokens. Such loops are
// functions of their own, so that they have all the registers.
template <int kCount, class Weights, class Inputs>
[[gnu::flatten, gnu::noinline]] void add_tile(const Weights& weights, const Inputs x, int length,
                                              Rows<float> totals) {
  using T = typename Inputs::Value;
  constexpr int kVectors = Weights::kVectors;
  constexpr bool kScalesLast = kScalesSums && kVectors > 1;
  constexpr int kBlocks = kScalesLast ? Weights::kBlocks : 1, kEach = kVectors / kBlocks;
  Floats sums[kCount][kFeatures];
#pragma GCC unroll 24
  for (int i = 0; i < kCount * kFeatures; ++i) sums[i / kFeatures][i % kFeatures] = Floats{};
  for (int64_t step = 0; step < length / kVectors; ++step)
#pragma GCC unroll 8
    for (int part = 0; part < kFeatures * kBlocks; ++part) {
      const int f = part / kBlocks, block = part % kBlocks;
      Floats own[kCount];
#pragma GCC unroll 6
      for (int t = 0; t < kCount; ++t) own[t] = kScalesLast ? Floats{} : sums[t][f];
#pragma GCC unroll 8
      for (int i = 0; i < kEach; ++i) {
        const int v = block * kEach + i;
        Vector row;
        if constexpr (kScalesLast) row = weights.times(1, f, step, v);
        else row = weights.vector(f, step, v);
#pragma GCC unroll 6
        for (int t = 0; t < kCount; ++t)
          own[t] = add_products<T>(own[t], row, x.vector(t, step * kVectors + v));
      }
#pragma GCC unroll 6
      for (int t = 0; t < kCount; ++t)
        if constexpr (kScalesLast) {
          const float scale = weights.scale(f, step, block);
          sums[t][f] = add_products<float>(sums[t][f], Vector(own[t]), broadcast(&scale));
        } else sums[t][f] = own[t];
    }
#pragma GCC unroll 6
  for (int t = 0; t < kCount; ++t) Inputs::add_to(totals[t], sums[t]);
}

// The same for kMost or fewer tokens.
template <int kMost, class Weights, class Inputs>
inline void matmul_tile(const Weights& weights, const Inputs x, int tokens, int length,
                        Rows<float> totals) {
  if constexpr (kMost > 1)
    if (tokens < kMost) return matmul_tile<kMost - 1>(weights, x, tokens, length, totals);
  add_tile<kMost>(weights, x, length, totals);
}

// The same for any number of tokens, and for `height` rows of a panel of dequantized weights.
template <template <class> class Inputs, class T>
inline void matmul_panel(Rows<T> panel, int height, Rows<T> x, int rows, int length,
                         Rows<float> totals) {
  // Tiles of like sizes: one with a token or two would wait for its own sums.
  for (int token = 0, tiles = (rows + kTokens - 1) / kTokens; tiles; --tiles) {
    const int tokens = (rows - token) / tiles;
    for (int f = 0; f < height; f += kFeatures)
      matmul_tile<kTokens>(panel.from(f), Inputs<T>{x.from(token)}, tokens, length,
                           totals.from(token, f / kFeatures * Inputs<T>::kOutputs));
    token += tokens;
  }
}

// Calls `keep(f, i, vectors)` with the i-th vectors of kTogether rows from row f, for all of them.
template <int kTogether, class Weights, class Keep>
[[gnu::flatten, gnu::noinline]] void unpack(const Weights& given, int length, const Keep keep) {
  const Weights weights = given;  // a copy, which the stores cannot alias
  constexpr int kVectors = Weights::kVectors;
  for (int f = 0; f < kFeatures; f += kTogether)
    for (int64_t step = 0; step < length / kVectors; ++step) {
      Vector vectors[kVectors][kTogether];  // all first: after a store, scales would be read again
#pragma GCC unroll 8
      for (int i = 0; i < kVectors * kTogether; ++i) {
        const int row = i / kVectors, v = i % kVectors;
        vectors[v][row] = weights.vector(f + row, step, v);
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) keep(f, step * kVectors + v, vectors[v]);
    }
}

}  // namespace
}  // namespace safeq
