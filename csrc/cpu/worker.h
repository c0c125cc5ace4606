// What the forward and the transposed product share: one thread's view of one segment, for one
// range of rows.
#pragma once

#include "packed.h"
#include "schedule.h"
#include "tile.h"

namespace safeq {
namespace {

// The adapter's ranks are more inputs: [x | xa] times [W | B]^T, or times W with A below it.
template <class T>
struct Worker {
  const Matmul& p;
  RowRange range;
  Rows<T> x, xa, panel;
  Rows<float> totals;

  // The lengths of a token's rows in `x` and `xa`, padded to whole vectors.
  static int padded_inputs(const Matmul& p) { return round_up(inputs(p), kLanes<T>); }
  static int padded_ranks(const Matmul& p) { return round_up(p.rank, kLanes<T>); }

  static int inputs(const Matmul& p) {
    return p.transposed ? p.weight.out_features : p.weight.in_features;
  }
  static int outputs(const Matmul& p) {
    return p.transposed ? p.weight.in_features : p.weight.out_features;
  }

  // Of `out` and `xa`.
  int64_t row_of(int token) const {
    const int position = range.first + token;
    return p.groups.order ? p.groups.order[position] : position;
  }

  Window window(int feature, int column, int rows_ahead) const {
    const int64_t n = p.weight.out_features, start = range.expert * n;
    return {start + feature, start + n, column, rows_ahead};
  }

  // kFeatures rows of A, of which those past the last repeat it.
  void arrange_A(int rank, int column, int length, Rows<T> out) const {
    with_type(p.A, p.adapter_dtype, [&](auto A) {
      for (int f = 0; f < kFeatures; ++f) {
        const int64_t row = int64_t(range.expert) * p.rank + std::min(rank + f, p.rank - 1);
        arrange(p.weight.bits, A + row * p.weight.in_features + column, length, out[f]);
      }
    });
  }

  void load_x(int token) const {
    const int64_t row = row_of(token), source = p.groups.count ? row / p.groups.fan_out : row;
    const int length = inputs(p);
    with_type(p.x, p.x_dtype, [&](auto all) {
      if (p.transposed) copy_padded(all + source * length, length, x[token], padded_inputs(p));
      else arrange(p.weight.bits, all + source * length, length, x[token]);
    });
  }

  void load_xa(int token) const {
    const int given = p.projects ? 0 : p.rank;
    copy_padded(p.xa + row_of(token) * given, given, xa[token], padded_ranks(p));
  }

  void clear() const { std::fill(totals[0], totals[range.rows], 0.f); }

  void add_bias(int first, int count) const {
    const int64_t width = outputs(p);
    if (p.bias)
      with_type(p.bias, p.bias_dtype, [&](auto all) {
        for (int f = 0; f < count; f += kFloats) {
          const Floats bias = load(all + range.expert * width + first + f, count - f);
          for (int token = 0; token < range.rows; ++token)
            store(totals[token] + f, load(totals[token] + f) + bias);
        }
      });
  }

  void write(int first, int count) const {
    const int64_t width = outputs(p);
    with_type(p.out, p.out_dtype, [&](auto all) {
      for (int token = 0; token < range.rows; ++token) {
        const auto out = all + row_of(token) * width + first;
        for (int f = 0; f < count; f += kFloats) store(out + f, load(totals[token] + f), count - f);
      }
    });
  }
};

}  // namespace
}  // namespace safeq
