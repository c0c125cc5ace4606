// The dense weight, bit for bit as bitsandbytes computes it. Rows are multiples of 32 long.
#pragma once

#include "scales.h"
#include "schedule.h"

namespace safeq {
namespace {

template <class T, class Scales>
[[gnu::flatten]] void dequantize_4bit(const Weight& w, const Scales scale_of, int64_t at,
                                      int64_t end, T* out) {
  const Codebook codebook(w.tables);
  for (const uint8_t* data = w.data; at < end; at += 32)
    codebook.dequantize_32(data + (at >> 1), scale_of(at), out + at);
}

template <class T>
void dequantize_int8(float scale, const uint8_t* data, int64_t at, int64_t end, T* out) {
  for (; at < end; at += kFloats) store(out + at, load_int8(data + at) * scale * (1.f / 127));
}

void dequantize_rows(const Weight& w, void* out, Dtype dtype) {
  with_type(out, dtype, [&](auto typed) {
#pragma omp parallel for if (worth_threads(w, 2 * kDequantizeCost))
    for (int64_t row = 0; row < w.out_features; ++row) {
      const int64_t start = row * w.in_features, end = start + w.in_features;
      if (w.bits == 8)
        dequantize_int8(static_cast<const float*>(w.scales)[row], w.data, start, end, typed);
      else with_scales(w, [&](auto scales) { dequantize_4bit(w, scales, start, end, typed); });
    }
  });
}

}  // namespace
}  // namespace safeq
