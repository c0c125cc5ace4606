// A hash of memory at the speed of reading it, which tells whether tensors hold what they held.
//
// As in UMAC's NH, each 64-bit word is offset by a key, and the product of its two halves joins a
// sum. The key depends on the word's position, and sums can be taken in any order, by any threads.
#pragma once

#include "values.h"

namespace safeq {
namespace {

using Words = uint64_t __attribute__((vector_size(sizeof(Vector))));
constexpr int kWords = sizeof(Vector) / 8;
constexpr int64_t kPiece = 1 << 12;  // bytes, which one thread takes
constexpr uint64_t kKeyStep = 0x9E3779B97F4A7C15;

inline Words hash_piece(const uint8_t* data, int64_t size, uint64_t position) {
  Words keys, products = {}, sums = {}, words;
  for (int i = 0; i < kWords; ++i) keys[i] = (position + i + 1) * kKeyStep;
  auto add = [&] {
    const Words keyed = words ^ keys;
    products += Words(multiply_halves(Vector(keyed), Vector(keyed >> 32)));
    sums += words;  // a product does not see one half while the other is zero
    keys += kWords * kKeyStep;
  };
  int64_t at = 0;
  for (; at + int64_t(sizeof(words)) <= size; at += sizeof(words)) {
    prefetch_next_page(data + at);
    std::memcpy(&words, data + at, sizeof(words));
    add();
  }
  if (at < size) {
    words = Words{};
    std::memcpy(&words, data + at, size - at);
    add();
  }
  return products + (sums << 32 | sums >> 32);
}

Fingerprint fingerprint(const std::vector<Bytes>& parts) {
  int64_t size = 0;
  for (const Bytes& part : parts) size += part.size;
  uint64_t totals[kWords] = {};
  auto add_own_share = [&](int own, int threads, uint64_t* to) {
    Words sum = {};
    for (size_t i = 0; i < parts.size(); ++i) {
      const int64_t pieces = (parts[i].size + kPiece - 1) / kPiece;
      for (int64_t piece = pieces * own / threads; piece < pieces * (own + 1) / threads; ++piece) {
        const int64_t at = piece * kPiece;
        sum += hash_piece(parts[i].data + at, std::min(kPiece, parts[i].size - at),
                          (uint64_t(i) << 40) + at / 8);
      }
    }
    for (int i = 0; i < kWords; ++i) to[i] += sum[i];
  };
  // Threads take the same shares as in the product, which then finds them in its cache.
  if (size < 1 << 16 || omp_get_max_threads() == 1) {
    add_own_share(0, 1, totals);
  } else {
#pragma omp parallel reduction(+ : totals)
    add_own_share(omp_get_thread_num(), omp_get_num_threads(), totals);
  }
  Fingerprint result = {};
  std::copy_n(totals, kWords, result.begin());
  return result;
}

}  // namespace
}  // namespace safeq
