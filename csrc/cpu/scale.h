// A float32 factor for each column, forward and back, in one pass. torch would first widen 16-bit
// operands into copies.
#pragma once

#include "values.h"

namespace safeq {
namespace {

inline bool worth_threads(int64_t rows, int width) { return rows * width >= 1 << 16; }

// Even a team of one takes OpenMP longer than a row takes here.
template <class Body>
inline void for_each(int64_t count, bool parallel, Body body) {
  if (parallel) {
#pragma omp parallel for
    for (int64_t i = 0; i < count; ++i) body(i);
  } else {
    for (int64_t i = 0; i < count; ++i) body(i);
  }
}

void scale_rows(Values out, Values z, const float* dora_scale, Values bias, int64_t rows,
                int width) {
  std::vector<float> widened(bias.data ? round_up(width, kFloats) : 0);
  float* const added = bias.data ? widened.data() : nullptr;
  if (added)
    with_type(bias.data, bias.dtype, [&](auto all) { copy_padded(all, width, added, width); });
  with_type(out.data, out.dtype, [&](auto to) {
    with_type(z.data, z.dtype, [&](auto from) {
      for_each(rows, worth_threads(rows, width), [&](int64_t row) {
        for_vectors(0, width, [&](int i, int count) {
          const Floats scaled = load(from + row * width + i, count) * load(dora_scale + i, count);
          store(to + row * width + i, added ? scaled + load(added + i, count) : scaled, count);
        });
      });
    });
  });
}

// Threads share the columns, so the order of a sum does not depend on how many there are.
void scale_rows_back(Values dz, float* sums, Values dy, Values z, const float* dora_scale,
                     int64_t rows, int width) {
  constexpr int kRun = 32;  // rows that are summed in float32, before they join a double
  const int vectors = (width + kFloats - 1) / kFloats;
  const Buffer<float> buffer(1, 1, width);
  float* const run = buffer.of(0)[0];
  std::vector<double> totals(width);
  with_type(dy.data, dy.dtype, [&](auto upstream) {
    with_type(z.data, z.dtype, [&](auto values) {
      const auto to = static_cast<decltype(values)>(dz.data);
#pragma omp parallel if (worth_threads(rows, width))
      {
        const int own = omp_get_thread_num(), threads = omp_get_num_threads();
        const int begin = int64_t(vectors) * own / threads * kFloats;
        const int end = std::min<int>(int64_t(vectors) * (own + 1) / threads * kFloats, width);
        for (int64_t first = 0; first < rows && begin < end; first += kRun) {
          std::fill(run + begin, run + round_up(end, kFloats), 0.f);
          for (int64_t row = first; row < std::min(first + kRun, rows); ++row)
            for_vectors(begin, end, [&](int i, int count) {
              const int64_t at = row * width + i;
              const Floats gradient = load(upstream + at, count);
              store(to + at, gradient * load(dora_scale + i, count), count);
              store(run + i, load(run + i) + gradient * load(values + at, count));
            });
          for (int i = begin; i < end; ++i) totals[i] += run[i];
        }
      }
    });
  });
  std::copy(totals.begin(), totals.end(), sums);
}

}  // namespace
}  // namespace safeq
