// What the kernels need from an instruction set, for AVX2. avx512.h has the same names.
//
// Every product is in float32. The order of a sum is free, so a vector is laid out as packed bytes
// dequantize fastest: for 4 bits, inputs 0, 2, 4, 6, then 1, 3, 5, 7; for int8, in their own order.
#pragma once

#include "kernels.h"

namespace safeq {
namespace {

using Floats = __m256;
using Vector = __m256i;

constexpr int kFloats = 8;
constexpr bool kMultipliesBfloat16 = false;
constexpr bool kScalesSums = true;  // once a token, rather than each of a step's eight vectors
constexpr int kTokens = 3;          // of a tile, whose sums then fill 12 of the 16 registers
constexpr int kStreamTokens = 6;    // up to so many, weights go from memory to registers
constexpr int kPanel = 32;          // features that many tokens are read once for

// The lanes past `count` are zero.
template <class T>
inline Floats load(const T* from, int count = kFloats) {
  T part[kFloats] = {};
  if (count < kFloats) {
    std::copy_n(from, count, part);
    from = part;
  }
  if constexpr (std::is_same_v<T, float>) return _mm256_loadu_ps(from);
  const __m128i words = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  if constexpr (std::is_same_v<T, half>) return _mm256_cvtph_ps(words);
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(words), 16));
}

inline Floats load_int8(const uint8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

// The same 32 bits in every lane.
inline Vector broadcast(const void* from) {
  return Vector(_mm256_set1_ps(*static_cast<const float*>(from)));
}

// To the nearest, and ties to even.
template <class T>
inline auto round_to(Floats values) {
  if constexpr (std::is_same_v<T, float>) return values;
  else if constexpr (std::is_same_v<T, half>)
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  else {
    const __v8su bits = __v8su(values);
    const __v8su rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    // Rounding could turn a NaN into an infinity or a zero.
    const Vector words = Vector(values == values ? rounded : 0x7FC0);
    return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  }
}

template <class T>
inline void store(T* to, Floats values, int count = kFloats) {
  const auto rounded = round_to<T>(values);
  if (count >= kFloats) std::memcpy(to, &rounded, sizeof(rounded));
  else if (count > 0) std::memcpy(to, &rounded, count * sizeof(T));
}

template <class T>
inline Floats add_products(Floats sums, Vector a, Vector b) {
  return _mm256_fmadd_ps(Floats(a), Floats(b), sums);
}

// The 64-bit products of the low halves of 64-bit lanes.
inline Vector multiply_halves(Vector a, Vector b) { return _mm256_mul_epu32(a, b); }

// Each vector's sum.
inline __m128 add_lanes(const Floats (&v)[kFeatures]) {
  const Floats ab = _mm256_unpacklo_ps(v[0], v[1]) + _mm256_unpackhi_ps(v[0], v[1]);
  const Floats cd = _mm256_unpacklo_ps(v[2], v[3]) + _mm256_unpackhi_ps(v[2], v[3]);
  const Floats sums = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
  return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}

// Only products in bfloat16 would need it.
template <class T>
Vector interleave(Vector a, Vector b, int upper) = delete;

// Puts whole steps of any dtype in the order above.
template <class T, class From>
inline void arrange(int bits, const From* from, int count, T* out) {
  const __v8si order = bits == 4 ? __v8si{0, 2, 4, 6, 1, 3, 5, 7} : __v8si{0, 1, 2, 3, 4, 5, 6, 7};
  for (int at = 0; at < count; at += kFloats)
    store(out + at, _mm256_permutevar8x32_ps(load(from + at), Vector(order)));
}

inline Floats in_own_order(Floats values) {
  return _mm256_permutevar8x32_ps(values, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// Undoes `arrange`, in place.
inline void restore_order(int bits, float* values, int count) {
  if (bits != 4) return;
  for (int at = 0; at < count; at += kFloats) store(values + at, in_own_order(load(values + at)));
}

// The i-th vector of a step, from two of which one is right for each half of the step's inputs.
template <class T>
inline Vector join_halves(Vector first, Vector second, int i) {
  return i < 4 ? first : second;
}

// The i-th vector of a step of int8 weights.
template <class T>
inline Vector int8_vector(const uint8_t* step, float scale, int i) {
  return Vector(load_int8(step + kFloats * i) * scale);
}

// The 16 values that 4-bit codes stand for. AVX2 cannot look floats up in so long a table, but it
// can look up 32 bytes at once. So each of a float's four bytes has a table of its own.
class Codebook {
  Vector tables[4];

 public:
  explicit Codebook(const float* from) {
    // Four values at a time, gather their first bytes, their second bytes, and so on.
    const __m128i by_byte = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m128 rows[4];
    for (int i = 0; i < 4; ++i)
      rows[i] = __m128(_mm_shuffle_epi8(__m128i(_mm_loadu_ps(from + 4 * i)), by_byte));
    _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
    for (int i = 0; i < 4; ++i) tables[i] = _mm256_broadcastsi128_si256(__m128i(rows[i]));
  }

  // The i-th vector of a step. Four vectors share most of this, which is done once when inlined.
  template <class T>
  Vector vector(const uint8_t* step, float scale, int i) const {
    const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i*>(step) + i / 4);
    // bitsandbytes stores even weights in the high nibbles. Those go to the register's lower half.
    const Vector shifts = _mm256_setr_epi64x(4, 4, 0, 0);
    const Vector codes =
        _mm256_srlv_epi64(_mm256_broadcastsi128_si256(packed), shifts) & _mm256_set1_epi8(15);
    auto two_bytes = [&](int first) {
      const Vector low = _mm256_shuffle_epi8(tables[first], codes);
      const Vector high = _mm256_shuffle_epi8(tables[first + 1], codes);
      return i & 2 ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
    };
    const Vector low = two_bytes(0), high = two_bytes(2);
    const Vector values =
        i & 1 ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high);
    return Vector(Floats(values) * scale);
  }

  // Writes 32 weights in their own order.
  template <class T>
  void dequantize_32(const uint8_t* from, float scale, T* out) const {
    Vector all[4];  // first, since after a store the bytes would be read again
    for (int i = 0; i < 4; ++i) all[i] = vector<float>(from, scale, i);
    for (int i = 0; i < 4; ++i) store(out + kFloats * i, in_own_order(Floats(all[i])));
  }
};

}  // namespace
}  // namespace safeq
