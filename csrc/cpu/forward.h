// out = x W^T + xa B^T + bias. For a few tokens, weights go from memory to registers. For more, a
// panel of them is dequantized into the cache and meets every token there.
#pragma once

#include "worker.h"

namespace safeq {
namespace {

// e^x to about a unit in the last place, from -87 to 88. Above that it is infinity.
inline Floats exponential(Floats x) {
  using Integers = decltype(x < x);
  constexpr float kLeast = -87, kMost = 88, kRounder = 0x1.8p23f;
  const Floats inside = x < kMost ? (x > kLeast ? x : kLeast) : kMost;
  // x = n ln 2 + r. The first part of ln 2 is so short that its product with n is exact.
  const Floats n = inside * 1.44269504f + kRounder - kRounder;
  const Floats r = inside - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = Floats{} + 1.f / 5040;
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * r + term;
  const Floats power = Floats((__builtin_convertvector(n, Integers) + 127) << 23);
  return x > kMost ? INFINITY : series * power;
}

// g = activation(g) * u, with each step but the last rounded to that dtype as torch would.
inline void gate(float* g, const float* u, int count, Activation activation, Dtype dtype) {
  with_type<void>(nullptr, dtype, [&](auto typed) {
    using Out = std::remove_pointer_t<decltype(typed)>;
    for (int i = 0; i < count; i += kFloats) {
      const Floats x = rounded<Out>(load(g + i));
      // Half of 1 + tanh(z) is the sigmoid of 2 z.
      const Floats z =
          activation == Activation::silu ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
      store(g + i, rounded<Out>(x / (1 + exponential(-z))) * rounded<Out>(load(u + i)));
    }
  });
}

template <class T>
struct Forward : Worker<T> {
  using Value = T;
  using Worker<T>::p, Worker<T>::range, Worker<T>::x, Worker<T>::xa, Worker<T>::panel,
      Worker<T>::totals;

  static constexpr int kChunk = 4096 / sizeof(T);  // inputs at a time, so that a tile fits the L1
  static constexpr int kPanelRows = kPanel, kMostOutputs = kPanel, kUnit = 16, kBatchRows = 512;
  static int panel_length(const Matmul& p) { return std::max(kChunk, Forward::padded_ranks(p)); }

  // Multiplies the panel's first rows by the tokens, for the totals from `output` on.
  void add_panel(int features, Rows<T> tokens, int depth, int output = 0) const {
    matmul_panel<AlongLanes>(panel, features, tokens, range.rows, depth / kLanes<T>,
                             totals.from(0, output));
  }

  // Some ranks of xa = scaling x A^T.
  void project(int begin, int end) const {
    const int k = p.weight.in_features;
    for (int first = begin; first < end; first += kPanel) {
      const int count = std::min(kPanel, end - first);
      this->clear();
      for (int column = 0; column < k; column += kChunk) {
        const int depth = std::min(kChunk, k - column);
        for (int f = 0; f < count; f += kFeatures)
          this->arrange_A(first + f, column, depth, panel.from(f));
        add_panel(count, x.from(0, column), depth);
      }
      for (int token = 0; token < range.rows; ++token)
        for (int f = 0; f < count; f += kFloats)
          store(xa[token] + first + f, load(totals[token] + f) * p.scaling, count - f);
    }
  }

  void add_base(int first, int count) const {
    const int k = p.weight.in_features;
    // At least a page ahead, or short rows would be needed before they have arrived.
    const int ahead = std::max(kFeatures, kPage * 8 / p.weight.bits / k);
    if (range.rows <= kStreamTokens)
      return for_packed<T>(p.weight, this->window(first, 0, ahead), count,
                           [&](const auto& w, int f) {
                             matmul_tile<kStreamTokens>(w, AlongLanes<T>{x}, range.rows,
                                                        k / kLanes<T>, totals.from(0, f));
                           });
    // A few tokens stay in the cache along with a panel of one tile.
    const int height = range.rows <= 3 * kStreamTokens ? kFeatures : count;
    for (int output = 0; output < count; output += height)
      for (int column = 0; column < k; column += kChunk) {
        const int depth = std::min(kChunk, k - column);
        const Window window = this->window(first + output, column, height);
        for_packed<T>(p.weight, window, height, [&](const auto& w, int f) {
          unpack<1>(w, depth / kLanes<T>, [to = panel.from(f)](int row, int64_t i, auto& vectors) {
            to.vector(row, i) = vectors[0];
          });
        });
        add_panel(height, x.from(0, column), depth, output);
      }
  }

  void add_adapter(int first, int count) const {
    const Groups& groups = p.groups;
    const int64_t feature_stride = groups.count ? groups.b_feature_stride : p.rank;
    const int64_t rank_stride = groups.count ? groups.b_rank_stride : 1;
    const int ranks = this->padded_ranks(p);
    with_type(p.B, p.adapter_dtype, [&](auto B) {
      B += range.expert * groups.b_expert_stride;
      for (int f = 0; f < round_up(count, kFeatures); ++f) {
        const auto row = B + (first + std::min(f, count - 1)) * feature_stride;
        if (rank_stride == 1) copy_padded(row, p.rank, panel[f], ranks);
        else gather_padded(row, rank_stride, p.rank, panel[f], ranks);
      }
    });
    add_panel(count, xa, ranks);
  }

  // B's rows then arrive while the base is multiplied.
  void prefetch_adapter(int first, int count) const {
    with_type(p.B, p.adapter_dtype, [&](auto B) {
      prefetch(B + int64_t(first) * p.rank, B + int64_t(first + count) * p.rank);
    });
  }

  // At most kPanel outputs, into the totals.
  void sum(int first, int count) const {
    if (p.rank && !p.groups.count) prefetch_adapter(first, count);
    this->clear();
    add_base(first, count);
    if (p.rank) add_adapter(first, count);
    this->add_bias(first, count);
  }

  void compute(int begin, int end) const {
    for (int first = begin; first < end; first += kPanel) {
      const int count = std::min(kPanel, end - first);
      sum(first, count);
      this->write(first, count);
    }
  }

  // out = activation(this) * up, where `up` has totals of its own.
  void compute_gated(const Forward& up, Activation activation, int begin, int end) const {
    for (int first = begin; first < end; first += kPanel) {
      const int count = std::min(kPanel, end - first);
      sum(first, count);
      up.sum(first, count);
      for (int token = 0; token < range.rows; ++token)
        gate(totals[token], up.totals[token], count, activation, p.out_dtype);
      this->write(first, count);
    }
  }
};

}  // namespace
}  // namespace safeq
