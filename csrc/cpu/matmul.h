// A whole launch: its memory, its threads and the order of its stages.
#pragma once

#include "forward.h"
#include "transposed.h"

namespace safeq {
namespace {

// The items of a launch's segments, end to end. Each segment starts on a multiple of `unit`.
class Concatenated {
  int count, starts[kMostSegments + 1] = {}, sizes[kMostSegments];

 public:
  template <class Size>
  Concatenated(const Launch& launch, int unit, Size size) : count(launch.count) {
    for (int i = 0; i < count; ++i) {
      sizes[i] = size(launch.segments[i]);
      starts[i + 1] = starts[i] + round_up(sizes[i], unit);
    }
  }

  int start(int segment) const { return starts[segment]; }
  int size() const { return starts[count]; }

  // Calls `body(segment, begin, end)` with each segment's part of those items.
  template <class Body>
  void split(int begin, int end, Body body) const {
    for (int i = 0; i < count; ++i) {
      const int first = std::max(begin - starts[i], 0), last = std::min(end - starts[i], sizes[i]);
      if (first < last) body(i, first, last);
    }
  }
};

// A Pass is a Worker that computes a range of outputs, which starts on a multiple of its kUnit. It
// takes kBatchRows tokens at a time, and has kMostOutputs totals for each.
template <class Pass>
void run_pass(const Launch& launch) {
  using T = typename Pass::Value;
  constexpr bool kForward = std::is_same_v<Pass, Forward<T>>;
  const Matmul& p = launch.segments[0];
  const std::vector<Batch> batches = batches_of(p, Pass::kBatchRows);
  if (batches.empty()) return;
  const bool gated = launch.activation != Activation::none;
  const Concatenated inputs(launch, 1, Pass::padded_inputs), ranks(launch, 1, Pass::padded_ranks);
  const Concatenated outputs(launch, Pass::kUnit, Pass::outputs);
  const Concatenated projected(launch, kFeatures,
                               [](const Matmul& m) { return m.projects ? m.rank : 0; });
  const int width = kForward && !gated ? outputs.size() : Pass::outputs(p);
  const int own_inputs = kForward ? 1 : launch.count;  // going forward, the segments have one x

  Weight whole = p.weight;
  int panel_length = Pass::panel_length(p);
  for (int i = 1; i < launch.count; ++i) {
    whole.out_features += launch.segments[i].weight.out_features;
    panel_length = std::max(panel_length, Pass::panel_length(launch.segments[i]));
  }
  const bool parallel = batches.size() > 1 || worth_threads(whole, batches[0].cost);
  const int threads = parallel ? omp_get_max_threads() : 1;
  const int rows = std::min(p.rows, Pass::kBatchRows), xa_at = inputs.start(own_inputs);
  // Allocated here, because an exception may not leave a parallel region.
  const Buffer<T> x(1, rows, xa_at + ranks.size());
  const Buffer<T> panels(threads, Pass::kPanelRows, panel_length);
  const Buffer<float> totals(threads << gated, rows, Pass::kMostOutputs);
  // peft's B has the experts side by side in each cache line, so they take turns at the outputs.
  const bool interleaved_B = kForward && p.rank && p.groups.b_expert_stride == 1;
  constexpr int kTurn = 32;
  auto tokens_of = [](const RowRange& r) { return r.rows; };
  auto ranks_of = [&](const RowRange&) { return projected.size(); };
  auto outputs_of = [&](const RowRange&) { return width; };

#pragma omp parallel if (parallel)
  for (const Batch& batch : batches) {
    const int own = omp_get_thread_num();
    auto pass = [&](const RowRange& r, int i) {
      const Rows<T> tokens = x.of(0).from(r.slot);
      return Pass{{launch.segments[i], r, tokens.from(0, kForward ? 0 : inputs.start(i)),
                   tokens.from(0, xa_at + ranks.start(i)), panels.of(own),
                   totals.of(gated ? 2 * own + i : own)}};
    };
    auto compute = [&](const RowRange& r, int begin, int end) {
      auto segment = [&](int i) { return pass(r, i); };
      if constexpr (!kForward) segment(0).compute(launch.count, segment, begin, end);
      else if (gated) segment(0).compute_gated(segment(1), launch.activation, begin, end);
      else outputs.split(begin, end, [&](int i, int a, int b) { segment(i).compute(a, b); });
    };
    for_own_share(batch, tokens_of, 1, [&](const RowRange& r, int begin, int end) {
      for (int token = begin; token < end; ++token)
        for (int i = 0; i < launch.count; ++i) {
          if (i < own_inputs) pass(r, i).load_x(token);
          pass(r, i).load_xa(token);
        }
    });
#pragma omp barrier
    if constexpr (kForward)
      if (projected.size()) {
        for_own_share(batch, ranks_of, kFeatures, [&](const RowRange& r, int begin, int end) {
          projected.split(begin, end, [&](int i, int a, int b) { pass(r, i).project(a, b); });
        });
#pragma omp barrier
      }
    if (interleaved_B) {
#pragma omp for nowait
      for (int first = 0; first < width; first += kTurn)
        for (const RowRange& r : batch.ranges) compute(r, first, std::min(first + kTurn, width));
    } else {
      for_own_share(batch, outputs_of, Pass::kUnit, compute);
    }
    if (&batch != &batches.back()) {  // the next one overwrites x
#pragma omp barrier
    }
  }
}

void clear_rows_of_no_expert(const Matmul& p) {
  const int64_t width = Worker<float>::outputs(p);
  with_type(p.out, p.out_dtype, [&](auto out) {
    for (int row = 0; row < p.rows; ++row)
      if (!has_expert(p.groups, row)) std::memset(out + row * width, 0, width * sizeof(*out));
  });
}

template <class T>
void matmul_in(const Launch& launch) {
  (launch.segments[0].transposed ? run_pass<Transposed<T>> : run_pass<Forward<T>>)(launch);
}

// No instruction set here has float16 products. What one lacks, it multiplies in float32.
void matmul_rows(const Launch& launch) {
  const Matmul& p = launch.segments[0];
  using Narrow = std::conditional_t<kMultipliesBfloat16, bfloat16, float>;
  if (p.groups.count) clear_rows_of_no_expert(p);
  (p.x_dtype == Dtype::bfloat16 ? matmul_in<Narrow> : matmul_in<float>)(launch);
}

}  // namespace
}  // namespace safeq
