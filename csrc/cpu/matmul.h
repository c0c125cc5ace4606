// A whole product: its memory, its threads and the order of its stages.
#pragma once

#include "forward.h"
#include "transposed.h"

namespace safeq {
namespace {

// A Pass is a Worker that computes a range of outputs, which starts on a multiple of its kUnit. It
// takes kBatchRows tokens at a time, and has kMostOutputs totals for each.
template <class Pass>
void run_pass(const Matmul& p) {
  using T = typename Pass::Value;
  const std::vector<Batch> batches = batches_of(p, Pass::kBatchRows);
  if (batches.empty()) return;
  const bool parallel = batches.size() > 1 || worth_threads(p.weight, batches[0].cost);
  const int threads = parallel ? omp_get_max_threads() : 1;
  const int rows = std::min(p.rows, Pass::kBatchRows);
  // Allocated here, because an exception may not leave a parallel region.
  const Buffer<T> x(1, rows, Pass::padded_inputs(p) + Pass::padded_ranks(p));
  const Buffer<T> panels(threads, Pass::kPanelRows, Pass::panel_length(p));
  const Buffer<float> totals(threads, rows, Pass::kMostOutputs);
  // peft's B has the experts side by side in each cache line, so they take turns at the outputs.
  const bool interleaved_B = !p.transposed && p.rank && p.groups.b_expert_stride == 1;
  constexpr int kTurn = 32;
  auto tokens_of = [](const Segment& s) { return s.rows; };
  auto ranks_of = [&](const Segment&) { return p.rank; };
  auto outputs_of = [&](const Segment&) { return Pass::outputs(p); };

#pragma omp parallel if (parallel)
  for (const Batch& batch : batches) {
    const int own = omp_get_thread_num();
    auto pass = [&](const Segment& s) {
      return Pass{{p, s, x.of(0).from(s.slot), panels.of(own), totals.of(own)}};
    };
    for_own_share(batch, tokens_of, 1, [&](const Segment& s, int begin, int end) {
      for (int token = begin; token < end; ++token) pass(s).load_token(token);
    });
#pragma omp barrier
    if constexpr (std::is_same_v<Pass, Forward<T>>)
      if (p.projects) {
        for_own_share(batch, ranks_of, kFeatures,
                      [&](const Segment& s, int begin, int end) { pass(s).project(begin, end); });
#pragma omp barrier
      }
    if (interleaved_B) {
#pragma omp for nowait
      for (int first = 0; first < Pass::outputs(p); first += kTurn)
        for (const Segment& s : batch.segments)
          pass(s).compute(first, std::min(first + kTurn, Pass::outputs(p)));
    } else {
      for_own_share(batch, outputs_of, Pass::kUnit,
                    [&](const Segment& s, int begin, int end) { pass(s).compute(begin, end); });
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
void matmul_in(const Matmul& p) {
  (p.transposed ? run_pass<Transposed<T>> : run_pass<Forward<T>>)(p);
}

// No instruction set here has float16 products. What one lacks, it multiplies in float32.
void matmul_rows(const Matmul& p) {
  using Narrow = std::conditional_t<kMultipliesBfloat16, bfloat16, float>;
  if (p.groups.count) clear_rows_of_no_expert(p);
  (p.x_dtype == Dtype::bfloat16 ? matmul_in<Narrow> : matmul_in<float>)(p);
}

}  // namespace
}  // namespace safeq
