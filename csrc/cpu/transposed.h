// out = x W + xa A + bias, which is the gradient of a layer's input. A strip of W's columns is
// dequantized into the cache, some rows at a time, and meets every token there.
//
// Row c of the panel serves outputs c * kFloats and on. It has a vector for each row of W, or in
// bfloat16 for each pair of rows, whose values then alternate.
#pragma once

#include "worker.h"

namespace safeq {
namespace {

template <class T>
struct Transposed : Worker<T> {
  using Value = T;
  using Worker<T>::p, Worker<T>::range, Worker<T>::x, Worker<T>::xa, Worker<T>::panel,
      Worker<T>::totals;

  static constexpr int kTogether = 4 / sizeof(T);        // rows of W in a vector
  static constexpr int kLength = 1024 / sizeof(Vector);  // vectors in a row of the panel
  static constexpr int kChunk = kLength * kTogether;
  static constexpr int kMostOutputs = 512, kUnit = kStep, kBatchRows = 192;
  static constexpr int kPanelRows = kMostOutputs / kFloats + kFeatures;  // the last are for A
  static int panel_length(const Matmul&) { return std::max(kLength * kLanes<T>, kMostOutputs); }

  // kFeatures rows of `count` columns become the panel's, from its input number `input` on.
  template <class Weights>
  void keep(const Weights& weights, int count, int input) const {
    auto put = [to = panel.from(0, input * kFloats)](int row, int64_t i, auto& vectors) {
      if constexpr (kTogether == 1) to.vector(i, row) = vectors[0];
      else
        for (int upper = 0; upper < 2; ++upper)
          to.vector(2 * i + upper, row / 2) = interleave<T>(vectors[0], vectors[1], upper);
    };
    unpack<kTogether>(weights, count / kLanes<T>, put);
  }

  // Multiplies `inputs` values of each token, as `fill(start, depth)` provides their rows.
  template <class Fill>
  void add(Rows<T> tokens, int inputs, int count, Fill fill) const {
    for (int start = 0; start < inputs; start += kChunk) {
      const int depth = round_up(std::min(kChunk, inputs - start), kFeatures);
      fill(start, depth);
      matmul_panel<AcrossLanes>(panel, count / kFloats, tokens.from(0, start), range.rows,
                                depth / kTogether, totals);
    }
  }

  // Adds at most kMostOutputs to the totals, in the order of `arrange`.
  void add_products(int first, int count) const {
    add(x, p.weight.out_features, count, [&](int start, int depth) {
      for_packed<T>(p.weight, this->window(start, first, 16), depth,
                    [&](const auto& weights, int f) { keep(weights, count, f); });
    });
    add(xa, p.rank, count, [&](int start, int depth) {
      const Rows<T> spare = panel.from(kPanelRows - kFeatures);
      for (int f = 0; f < depth; f += kFeatures) {
        this->arrange_A(start + f, first, count, spare);
        keep(spare, count, f);
      }
    });
  }

  // The sum over `segment(i)`, of which this is the first. They have the same totals.
  template <class Segment>
  void compute(int segments, Segment segment, int begin, int end) const {
    for (int first = begin; first < end; first += kMostOutputs) {
      const int count = std::min(kMostOutputs, end - first);
      this->clear();
      for (int i = 0; i < segments; ++i) segment(i).add_products(first, count);
      for (int token = 0; token < range.rows; ++token)
        restore_order(p.weight.bits, totals[token], count);
      this->add_bias(first, count);
      this->write(first, count);
    }
  }
};

}  // namespace
}  // namespace safeq
