// The dense weight on a CPU, bit for bit as bitsandbytes computes it. Rows are multiples of 32
// long.
#include "scales.h"

namespace safeq {
namespace {

// Each lane takes its byte, and the even ones its high nibble, as bitsandbytes stores them.
template <class T, class Levels>
void decode_4bit(const Levels levels, const uint8_t* data, int64_t at, int64_t end, T* out) {
  constexpr __v16si kLanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  for (; at < end; at += 64 / sizeof(T)) {
    const auto packed = reinterpret_cast<const __m128i*>(data + (at >> 1));
    __m512i codes;
    if constexpr (sizeof(T) == 4) {
      const __m512i bytes = _mm512_broadcastq_epi64(_mm_loadl_epi64(packed));
      codes =
          _mm512_srlv_epi32(_mm512_shuffle_epi8(bytes, __m512i(kLanes / 2)), _mm512_set1_epi64(4));
    } else {
      const __m512i bytes = _mm512_broadcast_i32x4(_mm_loadu_si128(packed));
      codes = _mm512_srlv_epi16(_mm512_shuffle_epi8(bytes, __m512i(kLanes * 0x10001)),
                                _mm512_set1_epi32(4));
    }
    _mm512_storeu_si512(out + at, levels.look_up(at, codes));
  }
}

template <class T>
void decode_int8(float scale, const uint8_t* data, int64_t at, int64_t end, T* out) {
  for (; at < end; at += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(data + at));
    store(out + at, _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes)) * scale * (1.f / 127));
  }
}

}  // namespace

void dequantize(const Weight& w, void* out, Dtype dtype, Stream) {
  with_type(out, dtype, [&](auto typed) {
    using T = std::remove_pointer_t<decltype(typed)>;
#pragma omp parallel for if (worth_threads(w, 4))
    for (int64_t row = 0; row < w.out_features; ++row) {
      const int64_t start = row * w.in_features, end = start + w.in_features;
      if (w.bits == 8)
        decode_int8(static_cast<const float*>(w.scales)[row], w.data, start, end, typed);
      else with_levels<T>(w, [&](auto levels) { decode_4bit(levels, w.data, start, end, typed); });
    }
  });
}

}  // namespace safeq
