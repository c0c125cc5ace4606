// The scales of a 4-bit weight, and the 16 values that a block's codes stand for.
#pragma once

#include "vectors.h"

namespace safeq {

// It holds copies of the weight's fields, which stores through vectors cannot alias.
template <class T, bool kNested>
class Levels {
  const void* scales;
  const float* tables;
  __m512 code;
  float offset;
  int block_shift, nested_shift;

  float scale(int64_t block) const {
    if constexpr (!kNested) return static_cast<const float*>(scales)[block];
    // bitsandbytes rounds the product and the sum apart, so build without FMA contraction.
    return tables[kScaleCodebookAt + static_cast<const uint8_t*>(scales)[block]] *
               tables[kScaleScalesAt + (block >> nested_shift)] +
           offset;
  }

 public:
  explicit Levels(const Weight& w)
      : scales(w.scales),
        tables(w.tables),
        code(_mm512_loadu_ps(w.tables)),
        offset(kNested ? w.tables[kScaleOffsetAt] : 0),
        block_shift(w.block_shift),
        nested_shift(w.nested_shift) {}

  // The weights whose codes are in the low four bits of each lane of T, from the block that holds
  // weight number `at`. A 16-bit permutation reads five bits, so its table is there twice.
  __m512i look_up(int64_t at, __m512i codes) const {
    const __m512 exact = code * scale(at >> block_shift);
    if constexpr (sizeof(T) == 4) return _mm512_permutexvar_epi32(codes, __m512i(exact));
    else return _mm512_permutexvar_epi16(codes, round_both<T>(exact, exact));
  }
};

// Calls `body` with the weight's levels.
template <class T, class Body>
inline void with_levels(const Weight& w, Body body) {
  if (w.nested_shift < 0) body(Levels<T, false>(w));
  else body(Levels<T, true>(w));
}

}  // namespace safeq
