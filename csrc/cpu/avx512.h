// What the kernels need from an instruction set, for AVX512-BF16. avx2.h has the same names.
//
// The order of a sum is free, so a step's 64 values are laid out as packed bytes dequantize
// fastest: its quarter j holds inputs j, j + 4, j + 8 and so on.
#pragma once

#include "kernels.h"

namespace safeq {
namespace {

using Floats = __m512;
using Vector = __m512i;  // of floats or of 16-bit values

constexpr int kFloats = 16;
constexpr bool kMultipliesBfloat16 = true;
constexpr bool kScalesSums = false;  // scaling a step's 16 values is cheaper
constexpr int kTokens = 6;           // of a tile, whose sums then fill 24 of the 32 registers
constexpr int kStreamTokens = 6;     // up to so many, weights go from memory to registers
constexpr int kPanel = 64;           // features that many tokens are read once for

inline __mmask16 first_lanes(int count) { return (1u << std::clamp(count, 0, 16)) - 1; }

// The lanes past `count` are zero.
template <class T>
inline Floats load(const T* from, int count = kFloats) {
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps(first_lanes(count), from);
  const __m256i words = _mm256_maskz_loadu_epi16(first_lanes(count), from);
  if constexpr (std::is_same_v<T, half>) return _mm512_cvtph_ps(words);
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(words), 16));
}

inline Floats load_int8(const uint8_t* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}

// The same 32 bits in every lane.
inline Vector broadcast(const void* from) {
  int32_t bits;
  std::memcpy(&bits, from, sizeof(bits));
  return _mm512_set1_epi32(bits);
}

template <class T>
inline __m256i round_to(Floats values) {
  if constexpr (std::is_same_v<T, half>) return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  else return __m256i(_mm512_cvtneps_pbh(values));
}

template <class T>
inline Vector round_both(Floats low, Floats high) {
  if constexpr (std::is_same_v<T, bfloat16>) return Vector(_mm512_cvtne2ps_pbh(high, low));
  else return _mm512_inserti64x4(_mm512_castsi256_si512(round_to<T>(low)), round_to<T>(high), 1);
}

template <class T>
inline void store(T* to, Floats values, int count = kFloats) {
  if constexpr (std::is_same_v<T, float>) _mm512_mask_storeu_ps(to, first_lanes(count), values);
  else _mm256_mask_storeu_epi16(to, first_lanes(count), round_to<T>(values));
}

// In bfloat16, each lane gains two neighbouring products.
template <class T>
inline Floats add_products(Floats sums, Vector a, Vector b) {
  if constexpr (std::is_same_v<T, float>) return _mm512_fmadd_ps(Floats(a), Floats(b), sums);
  else return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}

// The 64-bit products of the low halves of 64-bit lanes.
inline Vector multiply_halves(Vector a, Vector b) { return _mm512_mul_epu32(a, b); }

// Each vector's sum.
inline __m128 add_lanes(const Floats (&v)[kFeatures]) {
  const Floats ab = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
  const Floats cd = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
  const Floats sums = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
  const __m256 halves = _mm512_castps512_ps256(sums) + _mm512_extractf32x8_ps(sums, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

constexpr __v16si kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// a0 b0 a1 b1 and so on, from the lower (0) or upper (1) halves of two vectors of T.
template <class T>
inline Vector interleave(Vector a, Vector b, int upper) {
  constexpr __v16si i = kLaneNumbers;
  if constexpr (sizeof(T) == 4)
    return _mm512_permutex2var_epi32(a, Vector(i / 2 + i % 2 * 16 + 8 * upper), b);
  else return _mm512_permutex2var_epi16(a, Vector((i + 16 * upper) * 0x10001 + (32 << 16)), b);
}

// Puts whole steps of any dtype in the order above.
template <class T, class From>
inline void arrange(int /*bits*/, const From* from, int count, T* out) {
  auto every_other = [&](Floats low, Floats high, int start) {
    return _mm512_permutex2var_ps(low, Vector(2 * kLaneNumbers + start), high);
  };
  for (int at = 0; at < count; at += kStep)
    for (int j = 0; j < 4; ++j) {
      const Floats low = every_other(load(from + at), load(from + at + 16), j % 2);
      const Floats high = every_other(load(from + at + 32), load(from + at + 48), j % 2);
      store(out + at + 16 * j, every_other(low, high, j / 2));
    }
}

// Undoes `arrange`, in place.
inline void restore_order(int /*bits*/, float* values, int count) {
  for (float* step = values; step < values + count; step += kStep) {
    Vector quarters[4];
    std::memcpy(quarters, step, sizeof(quarters));
    for (int j = 0; j < 4; ++j) {
      const Vector even = interleave<float>(quarters[0], quarters[2], j / 2);
      const Vector odd = interleave<float>(quarters[1], quarters[3], j / 2);
      store(step + 16 * j, Floats(interleave<float>(even, odd, j % 2)));
    }
  }
}

// The i-th vector of a step, from two of which one is right for each half of the step's inputs.
// The second half fills the upper half of each quarter.
template <class T>
inline Vector join_halves(Vector first, Vector second, int /*i*/) {
  return _mm512_mask_blend_epi32(sizeof(T) == 4 ? 0xFF00 : 0xF0F0, first, second);
}

// The i-th vector of a step of int8 weights.
template <class T>
inline Vector int8_vector(const uint8_t* step, float scale, int i) {
  const Vector bytes = _mm512_loadu_si512(step);
  auto quarter = [&](int j) {
    return _mm512_cvtepi32_ps(_mm512_srai_epi32(_mm512_slli_epi32(bytes, 24 - 8 * j), 24)) * scale;
  };
  if constexpr (sizeof(T) == 4) return Vector(quarter(i));
  else return round_both<T>(quarter(2 * i), quarter(2 * i + 1));
}

// The 16 values that 4-bit codes stand for. bitsandbytes stores even weights in the high nibbles.
class Codebook {
  Floats values;

  // The codes are the low four bits of each lane of T. A 16-bit permutation reads five bits, so
  // its table is there twice.
  template <class T>
  Vector look_up(Vector codes, float scale) const {
    const Floats exact = values * scale;
    if constexpr (sizeof(T) == 4) return _mm512_permutexvar_epi32(codes, Vector(exact));
    else return _mm512_permutexvar_epi16(codes, round_both<T>(exact, exact));
  }

 public:
  explicit Codebook(const float* from) : values(load(from)) {}

  // The i-th vector of a step. Sixteen bits hold four inputs, one of each quarter.
  template <class T>
  Vector vector(const uint8_t* step, float scale, int i) const {
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(step));
    if constexpr (sizeof(T) == 4)
      return look_up<T>(_mm512_srli_epi32(_mm512_cvtepu16_epi32(words), 4 * (i ^ 1)), scale);
    const Vector shifts = _mm512_mask_set1_epi16(_mm512_set1_epi16(8 * i), 0xFFFF, 8 * i + 4);
    return look_up<T>(_mm512_srlv_epi16(_mm512_broadcast_i64x4(words), shifts), scale);
  }

  // Writes 32 weights in their own order. Each lane takes its byte, and then its nibble.
  template <class T>
  void dequantize_32(const uint8_t* from, float scale, T* out) const {
    if constexpr (sizeof(T) == 4) {
      for (int i = 0; i < 2; ++i) {
        const Vector all = _mm512_broadcastq_epi64(_mm_loadu_si64(from + 8 * i));
        const Vector own = _mm512_shuffle_epi8(all, Vector(kLaneNumbers / 2));
        const Vector codes = _mm512_srlv_epi32(own, _mm512_set1_epi64(4));
        _mm512_storeu_si512(out + 16 * i, look_up<T>(codes, scale));
      }
    } else {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
      const Vector all = _mm512_broadcast_i32x4(bytes);
      const Vector own = _mm512_shuffle_epi8(all, Vector(kLaneNumbers * 0x10001));
      _mm512_storeu_si512(out, look_up<T>(_mm512_srlv_epi16(own, _mm512_set1_epi32(4)), scale));
    }
  }
};

}  // namespace
}  // namespace safeq
