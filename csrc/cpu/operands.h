// A product's operands as vectors of bfloat16 or float, in steps of 64 inputs.
//
// The order of a sum is free, so a step is laid out as packed bytes decode fastest: its quarter j
// holds inputs j, j + 4, j + 8 and so on. `vector(feature, step, i)` gives a step's i-th vector.
#pragma once

#include "scales.h"

namespace safeq {

constexpr int kStep = 64;
constexpr int kFeatures = 4;  // rows of the weight that are read together

template <class T>
constexpr int kLanes = 64 / sizeof(T);

// Rows that start on cache lines.
template <class T>
struct Rows {
  static constexpr int kVectors = 1;
  T* first;
  int64_t pitch;

  T* operator[](int row) const { return first + row * pitch; }
  Rows from(int row, int column = 0) const { return {(*this)[row] + column, pitch}; }
  __m512i vector(int row, int64_t step, int) const {
    return _mm512_load_si512((*this)[row] + step * kLanes<T>);
  }
};

// Whole steps of any dtype, put in that order.
template <class T, class From>
inline void arrange(const From* from, int count, T* out) {
  constexpr __v16si kEven = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  auto every_other = [&](__m512 low, __m512 high, int start) {
    return _mm512_permutex2var_ps(low, __m512i(kEven + start), high);
  };
  for (int at = 0; at < count; at += kStep)
    for (int j = 0; j < 4; ++j) {
      const __m512 low = every_other(load(from + at), load(from + at + 16), j % 2);
      const __m512 high = every_other(load(from + at + 32), load(from + at + 48), j % 2);
      store(out + at + 16 * j, every_other(low, high, j / 2));
    }
}

// Four rows of a weight from a column on. Past the last row they repeat it.
template <class T, int kBits>
struct Packed {
  static constexpr int kVectors = kStep / kLanes<T>;
  const uint8_t* data;
  int64_t starts[kFeatures], ahead;

  // It prefetches `rows_ahead` further down, since the processor itself stops at each page.
  Packed(const Weight& w, int row, int column, int rows_ahead)
      : data(w.data), ahead(int64_t(rows_ahead) * w.in_features / 8 * kBits) {
    for (int f = 0; f < kFeatures; ++f)
      starts[f] = int64_t(std::min(row + f, w.out_features - 1)) * w.in_features + column;
  }

  const void* bytes(int f, int64_t step, int i) const {
    const uint8_t* address = data + (starts[f] >> (kBits == 4)) + step * 8 * kBits;
    if (i == 0) __builtin_prefetch(address + ahead, 0, 2);
    return address;
  }
};

// A step lies within one block.
template <class T, class Levels>
struct Packed4 : Packed<T, 4> {
  Levels levels;

  // Sixteen bits hold four inputs; bitsandbytes stores the even ones in the high nibbles.
  __m512i vector(int f, int64_t step, int i) const {
    const __m256i words = _mm256_loadu_si256(static_cast<const __m256i*>(this->bytes(f, step, i)));
    __m512i codes;
    if constexpr (sizeof(T) == 4) {
      codes = _mm512_srli_epi32(_mm512_cvtepu16_epi32(words), 4 * (i ^ 1));
    } else {
      const __m512i shifts = _mm512_mask_set1_epi16(_mm512_set1_epi16(8 * i), 0xFFFF, 8 * i + 4);
      codes = _mm512_srlv_epi16(_mm512_broadcast_i64x4(words), shifts);
    }
    return levels.look_up(this->starts[f] + step * kStep, codes);
  }
};

template <class T>
struct Packed8 : Packed<T, 8> {
  float scales[kFeatures];

  Packed8(const Weight& w, int row, int column, int rows_ahead)
      : Packed<T, 8>(w, row, column, rows_ahead) {
    for (int f = 0; f < kFeatures; ++f)
      scales[f] = static_cast<const float*>(w.scales)[std::min(row + f, w.out_features - 1)] / 127;
  }

  __m512i vector(int f, int64_t step, int i) const {
    const __m512i bytes = _mm512_loadu_si512(this->bytes(f, step, i));
    auto quarter = [&](int j) {
      return _mm512_cvtepi32_ps(_mm512_srai_epi32(_mm512_slli_epi32(bytes, 24 - 8 * j), 24)) *
             scales[f];
    };
    if constexpr (sizeof(T) == 4) return __m512i(quarter(i));
    else return round_both<T>(quarter(2 * i), quarter(2 * i + 1));
  }
};

// Calls `body` with four rows of the weight.
template <class T, class Body>
inline void with_packed(const Weight& w, int row, int column, int rows_ahead, Body body) {
  if (w.bits == 8) return body(Packed8<T>(w, row, column, rows_ahead));
  with_levels<T>(w, [&](auto levels) {
    body(Packed4<T, decltype(levels)>{{w, row, column, rows_ahead}, levels});
  });
}

}  // namespace safeq
