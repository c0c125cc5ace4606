// Adds to each row its own adapter's term, in float32. The factors are read where peft keeps them,
// and no row meets another's.
#pragma once

#include "values.h"

namespace safeq {
namespace {

constexpr int kLoraRows = kTokens / 3 * 2;  // that share a read of their adapter

// Some rows of one adapter.
struct RowTile {
  const Factors* adapter;
  int count;
  int64_t rows[kLoraRows];
};

inline std::vector<RowTile> tiles_of(const MultiLora& m) {
  std::vector<RowTile> tiles;
  for (size_t index = 0; index < m.adapters.size(); ++index) {
    const Factors* adapter = &m.adapters[index];
    for (size_t sequence = 0; sequence < m.owners.size(); ++sequence)
      for (int i = 0; i < m.length && m.owners[sequence] == int(index); ++i) {
        if (tiles.empty() || tiles.back().adapter != adapter || tiles.back().count == kLoraRows)
          tiles.push_back({adapter, 0, {}});
        tiles.back().rows[tiles.back().count++] = int64_t(sequence) * m.length + i;
      }
  }
  return tiles;
}

// out = x matrix^T, for kCount rows of x, which end in zeros, and a matrix of [height, width].
template <int kCount, class T>
[[gnu::flatten, gnu::noinline]] void matmul_dense(const T* matrix, int height, int width,
                                                  const Rows<float> x, const Rows<float> out) {
  for (int first = 0; first < height; first += kFeatures) {
    Floats sums[kCount][kFeatures] = {};
    for_vectors(0, width, [&](int i, int count) {
#pragma GCC unroll 4
      for (int f = 0; f < kFeatures; ++f) {
        const int64_t row = std::min(first + f, height - 1);
        prefetch_next_page(matrix + (row + kFeatures) * width + i);
        const Vector values = Vector(load(matrix + row * width + i, count));
#pragma GCC unroll 4
        for (int t = 0; t < kCount; ++t)
          sums[t][f] = add_products<float>(sums[t][f], values, Vector(load(x[t] + i)));
      }
    });
#pragma GCC unroll 4
    for (int t = 0; t < kCount; ++t) _mm_store_ps(out[t] + first, add_lanes(sums[t]));
  }
}

template <int kMost = kLoraRows>
inline void matmul_factor(const void* factor, Dtype dtype, int height, int width, int count,
                          Rows<float> x, Rows<float> out) {
  if constexpr (kMost > 1)
    if (count < kMost)
      return matmul_factor<kMost - 1>(factor, dtype, height, width, count, x, out);
  with_type(factor, dtype, [&](auto all) { matmul_dense<kMost>(all, height, width, x, out); });
}

// `wide` holds the tile's inputs, and then its terms.
inline void add_terms(Values out, Values x, const MultiLora& m, const RowTile& tile,
                      Rows<float> wide, Rows<float> xa) {
  const Factors& adapter = *tile.adapter;
  const int k = m.in_features, n = m.out_features, rank = adapter.rank;
  with_type(x.data, x.dtype, [&](auto all) {
    for (int t = 0; t < tile.count; ++t) copy_padded(all + tile.rows[t] * k, k, wide[t], k);
  });
  matmul_factor(adapter.A, adapter.dtype, rank, k, tile.count, wide, xa);
  for (int t = 0; t < tile.count; ++t) copy_padded(xa[t], rank, xa[t], rank);
  matmul_factor(adapter.B, adapter.dtype, n, rank, tile.count, xa, wide);
  with_type(out.data, out.dtype, [&](auto all) {
    for (int t = 0; t < tile.count; ++t)
      for_vectors(0, n, [&, to = all + tile.rows[t] * n](int i, int count) {
        store(to + i, load(to + i, count) + load(wide[t] + i, count) * adapter.scaling, count);
      });
  });
}

void multi_lora_rows(Values out, Values x, const MultiLora& m) {
  const std::vector<RowTile> tiles = tiles_of(m);
  int64_t values = 0;
  int rank = 0;
  for (const RowTile& tile : tiles) {
    values += int64_t(tile.adapter->rank) * (m.in_features + m.out_features);
    rank = std::max(rank, tile.adapter->rank);
  }
  const bool parallel = tiles.size() > 1 && values >= 1 << 15;
  const int threads = parallel ? omp_get_max_threads() : 1;
  const Buffer<float> wide(threads, kLoraRows, std::max(m.in_features, m.out_features));
  const Buffer<float> xa(threads, kLoraRows, rank);
#pragma omp parallel for if (parallel)
  for (size_t i = 0; i < tiles.size(); ++i)
    add_terms(out, x, m, tiles[i], wide.of(omp_get_thread_num()), xa.of(omp_get_thread_num()));
}

}  // namespace
}  // namespace safeq
