// The forward product on a CPU. For a few tokens, weights go from memory to registers. For more, a
// panel of them is decoded into the cache and meets every token there.
#include <omp.h>

#include <memory>

#include "tile.h"

namespace safeq {
namespace {

constexpr int kPanel = 64;         // features that many tokens are read once for
constexpr int kChunkBytes = 4096;  // of a panel's row, so that a tile's operands fit the L1

// Rows for each of several threads.
template <class T>
class Buffer {
  struct alignas(64) Line {
    T values[kLanes<T>];
  };
  int64_t pitch;  // an odd number of lines, or the rows would share one set of the cache
  int64_t share;  // with a page to spare, or threads would prefetch each other's lines
  std::unique_ptr<Line[]> lines;

 public:
  Buffer(int threads, int rows, int length)
      : pitch(length / kLanes<T> | 1), share(rows * pitch + 64), lines(new Line[threads * share]) {}
  Rows<T> of(int thread) const { return {lines[thread * share].values, pitch * kLanes<T>}; }
};

// A row of `rank` values, then zeros up to `length`.
template <class T, class From>
void pad_ranks(const From* from, int rank, T* out, int length) {
  for (int i = 0; i < length; i += 16) store(out + i, load(from + i, rank - i));
}

// One thread's share of the work. The adapter's ranks are more inputs: [x | xa] times [W | B].
template <class T>
struct Worker {
  static constexpr int kChunk = kChunkBytes / sizeof(T);
  const Product& p;
  int ranks;  // padded to whole vectors
  Rows<T> x, panel;
  Rows<float> totals;

  // Features at a time. A few tokens stay in the L1 along with a panel of one tile.
  int height() const { return p.rows > kTokens && p.rows <= 3 * kTokens ? kFeatures : kPanel; }

  void load_token(int token) const {
    const int64_t k = p.weight.in_features, given = p.projects ? 0 : p.rank;
    with_type(p.x, p.x_dtype, [&](auto all) { arrange(all + token * k, k, x[token]); });
    pad_ranks(p.xa + token * given, given, x[token] + k, ranks);
  }

  void clear() const { std::fill(totals[0], totals[p.rows], 0.f); }

  void add_panel(int features, int column, int depth) const {
    // Tiles of like sizes: one with a token or two would wait for its own sums.
    for (int token = 0, tiles = (p.rows + kTokens - 1) / kTokens; tiles; --tiles) {
      const int tokens = (p.rows - token) / tiles;
      for (int f = 0; f < features; f += kFeatures)
        multiply_tile(panel.from(f), x.from(token, column), tokens, depth, totals.from(token, f));
      token += tokens;
    }
  }

  // Four ranks of xa = scaling x A^T.
  void project(int rank) const {
    const int k = p.weight.in_features;
    clear();
    for (int column = 0; column < k; column += kChunk) {
      const int depth = std::min(kChunk, k - column);
      with_type(p.A, p.adapter_dtype, [&](auto A) {
        for (int f = 0; f < kFeatures; ++f)
          arrange(A + int64_t(std::min(rank + f, p.rank - 1)) * k + column, depth, panel[f]);
      });
      add_panel(kFeatures, column, depth);
    }
    const int count = std::min(kFeatures, p.rank - rank);
    for (int token = 0; token < p.rows; ++token)
      store(x[token] + k + rank, load(totals[token], count) * p.scaling, count);
  }

  void add_base(int first, int count) const {
    const int k = p.weight.in_features;
    if (p.rows <= kTokens) {
      for (int f = 0; f < count; f += kFeatures)
        with_packed<T>(p.weight, first + f, 0, kFeatures, [&](auto weights) {
          multiply_tile(weights, x, p.rows, k, totals.from(0, f));
        });
      return;
    }
    for (int column = 0; column < k; column += kChunk) {
      const int depth = std::min(kChunk, k - column);
      for (int f = 0; f < count; f += kFeatures)
        with_packed<T>(p.weight, first + f, column, height(),
                       [&](auto weights) { unpack(weights, depth, panel.from(f)); });
      add_panel(count, column, depth);
    }
  }

  void add_adapter(int first, int count) const {
    with_type(p.B, p.adapter_dtype, [&](auto B) {
      for (int f = 0; f < count || f % kFeatures; ++f)
        pad_ranks(B + int64_t(first + std::min(f, count - 1)) * p.rank, p.rank, panel[f], ranks);
    });
    add_panel(count, p.weight.in_features, ranks);
  }

  void write(int first, int count) const {
    for (int f = 0; f < count; f += 16) {
      __m512 bias = _mm512_setzero_ps();
      if (p.bias)
        with_type(p.bias, p.bias_dtype, [&](auto all) { bias = load(all + first + f, count - f); });
      with_type(p.out, p.out_dtype, [&](auto out) {
        for (int64_t token = 0; token < p.rows; ++token)
          store(out + token * p.weight.out_features + first + f, load(totals[token] + f) + bias,
                count - f);
      });
    }
  }
};

template <class T>
void multiply_in(const Product& p) {
  const int n = p.weight.out_features, ranks = (p.rank + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
  const int threads = worth_threads(p.weight, p.rows) ? omp_get_max_threads() : 1;
  // Allocated here, because an exception may not leave a parallel region.
  const Buffer<T> x(1, p.rows, p.weight.in_features + ranks);
  const Buffer<T> panels(threads, kPanel, std::max(Worker<T>::kChunk, ranks));
  const Buffer<float> totals(threads, p.rows, kPanel);

#pragma omp parallel if (threads > 1)
  {
    const int own = omp_get_thread_num();
    const Worker<T> worker{p, ranks, x.of(0), panels.of(own), totals.of(own)};
#pragma omp for
    for (int token = 0; token < p.rows; ++token) worker.load_token(token);
    if (p.projects) {
#pragma omp for
      for (int rank = 0; rank < p.rank; rank += kFeatures) worker.project(rank);
    }
#pragma omp for nowait
    for (int first = 0; first < n; first += worker.height()) {
      const int count = std::min(worker.height(), n - first);
      worker.clear();
      worker.add_base(first, count);
      if (p.rank) worker.add_adapter(first, count);
      worker.write(first, count);
    }
  }
}

}  // namespace

// These processors have no float16 products, so float16 multiplies in float32.
void multiply(const Product& p, Stream) {
  (p.x_dtype == Dtype::bfloat16 ? multiply_in<bfloat16> : multiply_in<float>)(p);
}

}  // namespace safeq
