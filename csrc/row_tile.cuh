// The rows that one block takes, and for a stack of experts, whose weights it multiplies them by.
//
// A block has the tokens from `first` up to `end`, or as many of them as fit in its tile. A token
// is a row of the product, or with sorted groups a position in `Groups::order`.
#pragma once

#include "launch.cuh"
#include "values.cuh"

namespace safeq {

template <int kTokens, bool kGrouped>
struct RowTile;

template <int kTokens>
struct RowTile<kTokens, false> {
  static constexpr int expert = 0;
  int first;
  const int& end;

  static int count(const Matmul& p) { return ceil_div(p.rows, kTokens); }
  __device__ RowTile(const Matmul& p, int index) : first(index * kTokens), end(p.rows) {}

  // A token's row of `out` and `xa`, and its row of x.
  __device__ int row(int token) const { return token; }
  __device__ int x_row(int token) const { return token; }
};

// No tile spans two experts. The host never learns how many rows each has, so it launches enough
// tiles for any routing: expert e's start at offsets[e] / kTokens + e, and some stay empty.
// With tiles of 4 rows and offsets 0, 6, 6, 11 of 12 rows:
//
//   tile      0     1     2     3     4     5     6
//   expert    0     0     1     2     2     none  none
//   tokens    0-3   4-5   -     6-9   10    11    -
template <int kTokens>
struct RowTile<kTokens, true> {
  const Groups& groups;
  int expert, first, end;

  static int count(const Matmul& p) {
    return p.groups.order ? p.rows / kTokens + p.groups.count + 1 : p.rows;
  }

  // Whole warps call this, once the routing is written.
  __device__ RowTile(const Matmul& p, int index) : groups(p.groups) {
    if (!groups.order) {
      expert = groups.experts[index], first = index, end = index + 1;
      return;
    }
    // Counting takes one round of loads, where a binary search would wait for each in turn.
    int passed = 0;
#pragma unroll 4
    for (int e = 1 + threadIdx.x % 32; e <= groups.count; e += 32) passed += first_tile(e) <= index;
    expert = __reduce_add_sync(~0u, passed);
    first = groups.offsets[expert] + (index - first_tile(expert)) * kTokens;
    end = expert < groups.count ? groups.offsets[expert + 1] : p.rows;
  }

  __device__ int first_tile(int e) const { return uint32_t(groups.offsets[e]) / kTokens + e; }
  __device__ bool empty() const { return first >= end; }
  __device__ bool has_expert() const { return 0 <= expert && expert < groups.count; }

  // Past the last token it repeats the last.
  __device__ int row(int token) const {
    return groups.order ? groups.order[min(token, end - 1)] : first;
  }

  __device__ int x_row(int token) const { return row(token) / groups.fan_out; }

  // Writes zeros to the tile's rows of `out`, in `columns` columns from `start` on.
  __device__ void clear(void* out, Dtype dtype, int width, int start, int columns) const {
    const float zero = 0;
    const int tokens = min(kTokens, end - first);
#pragma unroll 1
    for (int i = threadIdx.x; i < tokens * columns; i += blockDim.x)
      if (const int column = start + i % columns; column < width)
        store<1>(out, dtype, int64_t(row(first + i / columns)) * width + column, &zero);
  }
};

}  // namespace safeq
