// Values in memory, and the rows that hold them while a kernel works.
#pragma once

#include "kernels.h"

namespace safeq {
namespace {

template <class T>
constexpr int kLanes = sizeof(Vector) / sizeof(T);

constexpr int round_up(int size, int unit) { return (size + unit - 1) / unit * unit; }

// Calls `body` with `base` as a typed pointer.
template <class Void, class Body>
inline void with_type(Void* base, Dtype dtype, Body body) {
  void* address = const_cast<void*>(base);
  if (dtype == Dtype::float32) body(static_cast<float*>(address));
  else if (dtype == Dtype::bfloat16) body(static_cast<bfloat16*>(address));
  else body(static_cast<half*>(address));
}

// What storing the values as T would leave of them.
template <class T>
inline Floats rounded(Floats values) {
  T narrow[kFloats];
  store(narrow, values);
  return load(narrow);
}

constexpr int kPage = 4096, kCacheLine = 64;  // bytes

inline void prefetch(const void* begin, const void* end) {
  // GCC removes a loop that does nothing but prefetch, unless it has a side effect.
  for (auto at = static_cast<const char*>(begin); at < end; at += kCacheLine) {
    __builtin_prefetch(at, 0, 2);
    asm volatile("");
  }
}

// The processor's own prefetching stops at the end of each page.
inline void prefetch_next_page(const void* address) {
  __builtin_prefetch(static_cast<const char*>(address) + kPage, 0, 2);
}

// Calls `body(i, count)` for each vector of a range. Only the last one's count is not a constant.
template <class Body>
[[gnu::always_inline]] inline void for_vectors(int begin, int end, Body body) {
  int i = begin;
  for (; i + kFloats <= end; i += kFloats) body(i, kFloats);
  if (i < end) body(i, end - i);
}

// `count` values, then zeros up to `length`, which is whole vectors.
template <class T, class From>
inline void copy_padded(const From* from, int count, T* out, int length) {
  int i = 0;
  for (; i + kFloats <= count; i += kFloats) store(out + i, load(from + i));
  for (; i < length; i += kFloats) store(out + i, load(from + i, count - i));
}

// Likewise for values that lie `stride` apart.
template <class T, class From>
inline void gather_padded(const From* from, int64_t stride, int count, T* out, int length) {
  for (int i = 0; i < length; i += kFloats) {
    From part[kFloats] = {};
    for (int j = 0; j < std::min(kFloats, count - i); ++j) part[j] = from[(i + j) * stride];
    store(out + i, load(part));
  }
}

// Rows that start on cache lines. They can stand in for a packed weight, in steps of one vector.
template <class T>
struct Rows {
  static constexpr int kVectors = 1, kBlocks = 1;
  T* first;
  int64_t pitch;

  T* operator[](int row) const { return first + row * pitch; }
  Rows from(int row, int column = 0) const { return {(*this)[row] + column, pitch}; }
  Vector& vector(int row, int64_t step, int = 0) const {
    return *reinterpret_cast<Vector*>((*this)[row] + step * kLanes<T>);
  }
};

// Rows for each of several threads.
template <class T>
class Buffer {
  static constexpr int kLine = kCacheLine / sizeof(T);
  struct alignas(64) Line {
    T values[kLine];
  };
  int64_t pitch;  // an odd number of lines, or the rows would share one set of the cache
  int64_t share;  // with a page to spare, or threads would prefetch each other's lines
  std::unique_ptr<Line[]> lines;

 public:
  Buffer(int threads, int rows, int length)
      : pitch((length + kLine - 1) / kLine | 1),
        share(rows * pitch + 64),
        lines(new Line[threads * share]) {}
  Rows<T> of(int thread) const { return {lines[thread * share].values, pitch * kLine}; }
};

}  // namespace
}  // namespace safeq
