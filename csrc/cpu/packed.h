// A quantized weight as vectors of bfloat16 or float. `vector(feature, step, i)` gives the i-th
// vector of a step, in the order of `arrange`. A step has kBlocks blocks, and `times` puts a
// number in the place of their `scale(feature, step, block)`.
#pragma once

#include "scales.h"

namespace safeq {
namespace {

// Where to read: kFeatures rows from a column on. Past `end`, they repeat the last row.
struct Window {
  int64_t row, end;
  int column;
  int rows_ahead;  // to prefetch, since the processor itself stops at each page

  int64_t row_of(int f) const { return std::min(row + f, end - 1); }
};

template <class T, int kBits>
struct Packed {
  static constexpr int kVectors = kStep / kLanes<T>;
  const uint8_t* data;
  int64_t starts[kFeatures], ahead;

  Packed(const Weight& w, Window window)
      : data(w.data), ahead(int64_t(window.rows_ahead) * w.in_features / 8 * kBits) {
    for (int f = 0; f < kFeatures; ++f)
      starts[f] = window.row_of(f) * w.in_features + window.column;
  }

  const uint8_t* bytes(int f, int64_t step, int i) const {
    const uint8_t* address = data + (starts[f] >> (kBits == 4)) + step * 8 * kBits;
    if (i == 0) __builtin_prefetch(address + ahead, 0, 2);
    return address;
  }
};

template <class T, class Scales, int kScales>
struct Packed4 : Packed<T, 4> {
  static constexpr int kBlocks = kScales;
  Scales scale_of;
  Codebook codebook;

  float scale(int f, int64_t step, int block) const {
    const int64_t at = this->starts[f] + step * kStep;
    return kBlocks == 1 ? scale_of(at) : scale_of.of_pair(at, block);
  }
  Vector times(float scale, int f, int64_t step, int i) const {
    return codebook.vector<T>(this->bytes(f, step, i), scale, i);
  }
  Vector vector(int f, int64_t step, int i) const {
    const Vector first = times(scale(f, step, 0), f, step, i);
    if constexpr (kBlocks == 1) return first;
    else return join_halves<T>(first, times(scale(f, step, 1), f, step, i), i);
  }
};

template <class T>
struct Packed8 : Packed<T, 8> {
  static constexpr int kBlocks = 1;
  float scales[kFeatures];

  Packed8(const Weight& w, Window window) : Packed<T, 8>(w, window) {
    for (int f = 0; f < kFeatures; ++f)
      scales[f] = static_cast<const float*>(w.scales)[window.row_of(f)] / 127;
  }

  float scale(int f, int64_t, int) const { return scales[f]; }
  Vector times(float scale, int f, int64_t step, int i) const {
    return int8_vector<T>(this->bytes(f, step, i), scale, i);
  }
  Vector vector(int f, int64_t step, int i) const { return times(scales[f], f, step, i); }
};

// Calls `body(weights, f)` for the window moved down by f = 0, kFeatures, ... below `rows`.
template <class T, class Body>
inline void for_packed(const Weight& w, Window window, int rows, Body body) {
  auto walk = [&](auto read) {
    for (int f = 0; f < rows; f += kFeatures, window.row += kFeatures) body(read(), f);
  };
  if (w.bits == 8) return walk([&] { return Packed8<T>(w, window); });
  const Codebook codebook(w.tables);
  with_scales(w, [&](auto scales) {
    using Scales = decltype(scales);
    if (1 << w.block_shift < kStep)
      walk([&] { return Packed4<T, Scales, 2>{{w, window}, scales, codebook}; });
    else walk([&] { return Packed4<T, Scales, 1>{{w, window}, scales, codebook}; });
  });
}

}  // namespace
}  // namespace safeq
