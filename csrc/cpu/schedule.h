// Which rows meet which expert, and which thread computes what.
#pragma once

#include "kernels.h"

namespace safeq {
namespace {

constexpr int kDequantizeCost = 4;  // it takes as long as a weight's products with 4 tokens

// Rows that meet the same weight. An ordinary weight is expert 0 of a stack of one.
struct RowRange {
  int expert;
  int first, rows;  // in Groups::order, if there is one
  int slot;         // where they start in their batch

  int cost() const { return rows + kDequantizeCost; }
};

struct Batch {
  std::vector<RowRange> ranges;
  int rows = 0, cost = 0;
};

// Under some 10 µs of work, threads would mostly wait for each other.
inline bool worth_threads(const Weight& w, int cost) {
  return int64_t(w.out_features) * w.in_features * cost >= 1 << 21;
}

inline bool has_expert(const Groups& groups, int row) {
  return groups.experts[row] >= 0 && groups.experts[row] < groups.count;
}

// Every row that has an expert, so many at a time: that bounds the memory, and suits the cache.
inline std::vector<Batch> batches_of(const Matmul& p, int most_rows) {
  std::vector<Batch> batches;
  auto add = [&](int expert, int first, int end) {
    for (int parts = (end - first + most_rows - 1) / most_rows; parts > 0; --parts) {
      const int rows = (end - first) / parts;
      if (batches.empty() || batches.back().rows + rows > most_rows) batches.emplace_back();
      Batch& batch = batches.back();
      batch.ranges.push_back({expert, first, rows, batch.rows});
      batch.rows += rows;
      batch.cost += batch.ranges.back().cost();
      first += rows;
    }
  };
  const Groups& groups = p.groups;
  if (!groups.count) add(0, 0, p.rows);
  else if (groups.order)
    for (int e = 0; e < groups.count; ++e) add(e, groups.offsets[e], groups.offsets[e + 1]);
  else
    for (int row = 0; row < p.rows; ++row)
      if (has_expert(groups, row)) add(groups.experts[row], row, row + 1);
  return batches;
}

// Calls `body(range, begin, end)` with this thread's share of the `size(range)` items that each
// range has, cut at multiples of `unit`. Shares are of like cost, and unbroken for prefetching.
template <class Size, class Body>
inline void for_own_share(const Batch& batch, Size size, int unit, Body body) {
  const int threads = omp_get_num_threads();
  int64_t start = int64_t(batch.cost) * omp_get_thread_num();  // relative to each range in turn
  for (const RowRange& range : batch.ranges) {
    const int64_t cost = int64_t(range.cost()) * threads;
    const int items = size(range), units = (items + unit - 1) / unit;
    auto item_at = [&](int64_t at) {
      return std::min<int>(std::clamp<int64_t>(at, 0, cost) * units / cost * unit, items);
    };
    const int begin = item_at(start), end = item_at(start + batch.cost);
    if (begin < end) body(range, begin, end);
    start -= cost;
  }
}

}  // namespace
}  // namespace safeq
