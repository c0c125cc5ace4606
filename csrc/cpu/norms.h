// The norm of each row of W + s B A, which is never formed. For a row w of W and b of s B,
//
//   |w + b A|^2 = |w|^2 + b . (2 A w + A A^T b),
//
// so the work is that of a product with as many tokens as the adapter has ranks.
#pragma once

#include "packed.h"
#include "schedule.h"
#include "tile.h"

namespace safeq {
namespace {

template <class T>
struct Norms {
  static constexpr int kChunk = 4096 / sizeof(T);  // as in a forward product

  const Weight& w;
  Dtype dequantized;
  const Factors& adapter;
  Rows<T> A;         // arranged as a product's tokens, and repeated up to a multiple of kFeatures
  Rows<float> gram;  // A A^T, with zeros after each row
  // One thread's own.
  Rows<T> panel;
  Rows<float> totals, b;

  void arrange_rank(int rank) const {
    const int64_t row = std::min(rank, adapter.rank - 1);
    with_type(adapter.A, adapter.dtype, [&](auto all) {
      arrange(w.bits, all + row * w.in_features, w.in_features, A[rank]);
    });
  }

  // Adds the products of kFeatures rows with all of A, from a column on, to the totals.
  void add_products_with_A(Rows<T> rows, int column, int depth) const {
    matmul_panel<AlongLanes>(rows, kFeatures, A.from(0, column), adapter.rank, depth / kLanes<T>,
                             totals);
  }

  void clear() const { std::fill(totals[0], totals[adapter.rank], 0.f); }

  void fill_gram(int first) const {
    clear();
    for (int column = 0; column < w.in_features; column += kChunk)
      add_products_with_A(A.from(first, column), column, std::min(kChunk, w.in_features - column));
    for (int f = 0; f < kFeatures; ++f)
      for (int rank = 0; rank < round_up(adapter.rank, kFloats); ++rank)
        gram[first + f][rank] = rank < adapter.rank ? totals[rank][f] : 0;
  }

  // Rounds the panel as a dense copy of the weight would be, and returns its rows' sums of squares.
  __m128 squares(int depth) const {
    Floats sums[kFeatures] = {};
    with_type<void>(panel.first, dequantized, [&](auto dense) {
      using Dense = std::remove_pointer_t<decltype(dense)>;
      for (int i = 0; i < depth / kLanes<T>; ++i)
#pragma GCC unroll 4
        for (int f = 0; f < kFeatures; ++f) {
          Vector& values = panel.vector(f, i);
          if constexpr (std::is_same_v<T, float>) values = Vector(rounded<Dense>(Floats(values)));
          sums[f] = add_products<T>(sums[f], values, values);
        }
    });
    return add_lanes(sums);
  }

  // b . (2 A w + A A^T b) for kFeatures rows, whose A w is in the totals.
  __m128 adapter_terms(int first) const {
    const int rank = adapter.rank;
    Floats sums[kFeatures] = {};
    with_type(adapter.B, adapter.dtype, [&](auto B) {
      for (int f = 0; f < kFeatures; ++f) {
        const int64_t row = std::min(first + f, w.out_features - 1);
        for (int i = 0; i < rank; i += kFloats)
          store(b[f] + i, load(B + row * rank + i, rank - i) * adapter.scaling);
      }
    });
    for (int i = 0; i < rank; i += kFloats) {
      Floats part[kFeatures] = {};
      for (int other = 0; other < rank; ++other)
#pragma GCC unroll 4
        for (int f = 0; f < kFeatures; ++f)
          part[f] = add_products<float>(part[f], gram.vector(other, i / kFloats),
                                        broadcast(b[f] + other));
      for (int f = 0; f < kFeatures; ++f) sums[f] += part[f] * load(b[f] + i);
    }
    __m128 cross = {};
    for (int i = 0; i < rank; ++i)
      cross += _mm_load_ps(totals[i]) * __m128{b[0][i], b[1][i], b[2][i], b[3][i]};
    return add_lanes(sums) + 2 * cross;
  }

  void compute(int first, float* out) const {
    double sums[kFeatures] = {};
    auto add = [&](__m128 part) {
      for (int f = 0; f < kFeatures; ++f) sums[f] += part[f];
    };
    clear();
    for (int column = 0; column < w.in_features; column += kChunk) {
      const int depth = std::min(kChunk, w.in_features - column);
      const Window window{first, w.out_features, column, kFeatures};
      for_packed<T>(w, window, kFeatures, [&](const auto& packed, int) {
        unpack<1>(packed, depth / kLanes<T>, [to = panel](int row, int64_t i, auto& vectors) {
          to.vector(row, i) = vectors[0];
        });
      });
      add(squares(depth));
      add_products_with_A(panel, column, depth);
    }
    add(adapter_terms(first));
    for (int f = 0; f < std::min(kFeatures, w.out_features - first); ++f)
      out[first + f] = std::sqrt(sums[f] < 0 ? 0 : sums[f]);  // a NaN stays one
  }
};

template <class T>
void norms_in(const Weight& w, Dtype dequantized, const Factors& adapter, float* out) {
  const int ranks = round_up(adapter.rank, kFeatures), padded = round_up(adapter.rank, kFloats);
  const bool parallel = worth_threads(w, adapter.rank + kDequantizeCost);
  const int threads = parallel ? omp_get_max_threads() : 1;
  const Buffer<T> A(1, ranks, w.in_features), panels(threads, kFeatures, Norms<T>::kChunk);
  const Buffer<float> gram(1, ranks, padded), totals(threads, adapter.rank, kFeatures);
  const Buffer<float> b(threads, kFeatures, padded);
#pragma omp parallel if (parallel)
  {
    const int own = omp_get_thread_num();
    const Norms<T> norms{w,          dequantized,        adapter,        A.of(0),
                         gram.of(0), panels.of(own), totals.of(own), b.of(own)};
#pragma omp for
    for (int rank = 0; rank < ranks; ++rank) norms.arrange_rank(rank);
#pragma omp for
    for (int first = 0; first < ranks; first += kFeatures) norms.fill_gram(first);
#pragma omp for nowait
    for (int first = 0; first < w.out_features; first += kFeatures) norms.compute(first, out);
  }
}

void row_norms(const Weight& w, Dtype dequantized, Dtype compute, const Factors& adapter,
               float* out) {
  using Narrow = std::conditional_t<kMultipliesBfloat16, bfloat16, float>;
  const bool narrow = dequantized == Dtype::bfloat16 && compute == Dtype::bfloat16;
  (narrow ? norms_in<Narrow> : norms_in<float>)(w, dequantized, adapter, out);
}

}  // namespace
}  // namespace safeq
