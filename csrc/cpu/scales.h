// The scales of a 4-bit weight.
#pragma once

#include "values.h"

namespace safeq {
namespace {

// It holds copies of the weight's fields, which stores through vectors cannot alias.
template <bool kNested>
class Scales {
  const void* scales;
  const float* tables;
  float offset;
  int block_shift, nested_shift;

 public:
  explicit Scales(const Weight& w)
      : scales(w.scales),
        tables(w.tables),
        offset(kNested ? w.tables[kScaleOffsetAt] : 0),
        block_shift(w.block_shift),
        nested_shift(w.nested_shift) {}

  // Of weight number `at`.
  float operator()(int64_t at) const { return of_block(at >> block_shift, 0); }

  // Of the first (0) or second (1) block of 32 in the step that starts at weight number `at`.
  float of_pair(int64_t at, int which) const { return of_block(at >> 5, which); }

 private:
  // Of block `first + past`, which must have the second-level scale of `first`.
  float of_block(int64_t first, int past) const {
    if constexpr (!kNested) return static_cast<const float*>(scales)[first + past];
    // bitsandbytes rounds the product and the sum apart, so build without FMA contraction.
    return tables[kScaleCodebookAt + static_cast<const uint8_t*>(scales)[first + past]] *
               tables[kScaleScalesAt + (first >> nested_shift)] +
           offset;
  }
};

// Calls `body` with the weight's scales.
template <class Body>
inline void with_scales(const Weight& w, Body body) {
  if (w.nested_shift < 0) body(Scales<false>(w));
  else body(Scales<true>(w));
}

}  // namespace
}  // namespace safeq
