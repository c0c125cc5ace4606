// RMSNorm and RoPE for a decode step, where each of torch's operators costs more than all of this.
// They compute in float32, on one thread.
#pragma once

#include "values.h"

namespace safeq {
namespace {

void rms_norm_rows(void* out, float* factors, Values x, Values weight, float eps, float offset,
                   int64_t rows, int width) {
  with_type(x.data, x.dtype, [&](auto from) {
    with_type(weight.data, weight.dtype, [&](auto weights) {
      auto to = static_cast<decltype(from)>(out);
      for (int64_t row = 0; row < rows; ++row, from += width, to += width) {
        Floats squares[kFeatures] = {};
        for_vectors(0, width, [&](int i, int count) {
          const Floats values = load(from + i, count);
          squares[i / kFloats % kFeatures] += values * values;
        });
        const __m128 sums = add_lanes(squares);
        const float mean = ((sums[0] + sums[1]) + (sums[2] + sums[3])) / width;
        const float factor = factors[row] = 1 / std::sqrt(mean + eps);
        for_vectors(0, width, [&](int i, int count) {
          const Floats unit = load(from + i, count) * factor;
          store(to + i, unit * (load(weights + i, count) + offset), count);
        });
      }
    });
  });
}

// The tables have x's dtype, and so has `out`, which is contiguous.
void rope_heads(void* out, Values x, const void* cos, const void* sin, const Rotation& r) {
  const int half = r.rotated / 2, second = r.table_width - half;
  with_type(x.data, x.dtype, [&](auto all) {
    using Pointer = decltype(all);
    auto to = static_cast<Pointer>(out);
    for (int64_t row = 0; row < r.rows; ++row) {
      const auto c = static_cast<Pointer>(const_cast<void*>(cos)) + row * r.table_stride;
      const auto s = static_cast<Pointer>(const_cast<void*>(sin)) + row * r.table_stride;
      for (int head = 0; head < r.heads; ++head, to += r.channels) {
        const auto from = all + row * r.row_stride + head * r.head_stride;
        for_vectors(0, half, [&](int i, int count) {
          const Floats a = load(from + i, count), b = load(from + half + i, count);
          store(to + i, a * load(c + i, count) - b * load(s + i, count), count);
          const int j = second + i;
          store(to + half + i, b * load(c + j, count) + a * load(s + j, count), count);
        });
        std::copy(from + r.rotated, from + r.channels, to + r.rotated);
      }
    }
  });
}

}  // namespace
}  // namespace safeq
