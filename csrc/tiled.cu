// The product for tens to hundreds of rows, forward and backward. Activations and packed bytes
// stream through shared memory; weights are dequantized in registers, as the tensor cores' left
// operand, and never exist in memory. Hopper multiplies with wgmma, older devices with mma.
#include "tiled_adapter.cuh"
#include "tiled_stage.cuh"

namespace safeq {
namespace {

// With split-K, a block writes its float32 share, and `sum_splits` writes the output.
__device__ inline void* destination(const Matmul& p) {
  return p.splits > 1 ? p.partial + int64_t(blockIdx.z) * p.rows * feature_count(p) : p.out;
}

template <class T, int kBits, bool kTransposed, int kTokens, int kWarps, int kStages, bool kGrouped>
struct Tiled {
  static constexpr int kFeatures = 32 * kWarps, kThreads = 32 * kWarps;
  // A transposed product is a gradient, unless experts are stored [inputs, outputs].
  static constexpr bool kTakesBias = !kTransposed || kGrouped;
  using Dequant = Dequantizer<T, kBits, kThreads>;
  using Stage = WeightStage<T, kBits, kTransposed, kFeatures>;
  using Sums = TileSums<kTokens>;
  using Rows = RowTile<kTokens, kGrouped>;

  struct Shared {
    uint8_t x[kStages][kTokens * kStep * sizeof(T)];
    uint8_t weights[kStages][kFeatures * kStep * kBits / 8];
    T scales[2][kPanelSteps][kFeatures + 8];
    typename Dequant::Shared dequantizer;
  };

  __device__ static void accumulate(Sums& sums, Shared& shared, const Matmul& p, const Rows& rows,
                                    int first_feature) {
    const Weight& w = p.weight;
    const int inputs = kTransposed ? w.out_features : w.in_features, features = feature_count(p);
    const int first_step = inputs / kStep * blockIdx.z / p.splits;
    const int steps = inputs / kStep * (blockIdx.z + 1) / p.splits - first_step;

    auto x = input_window<T, kThreads>(p, rows, inputs, first_step * kStep);
    auto weights = Stage::copier(w, rows.expert, first_feature, first_step * kStep);
    auto fetch = [&](int step, int stage) {
      if (step < steps) {
        x.copy_and_slide(shared_address(shared.x[stage]), kStep * sizeof(T));
        weights.copy_and_slide(shared_address(shared.weights[stage]), Stage::slide(weights));
      }
      commit_copies();
    };

    // Neighbouring lanes take successive steps, whose scales lie together going forward.
    Dequant dequantizer(shared.dequantizer);
    ScaleLoads<kBits, kPanelSteps> scales;
    auto scale_item = [](int i) { return int(threadIdx.x + i * kThreads) / kPanelSteps; };
    auto request_scales = [&](int panel_start) {
      const int step = first_step + min(panel_start + int(threadIdx.x) % kPanelSteps, steps - 1);
      scales.request(w, [&](int i) {
        const int2 at = Stage::scale_source(scale_item(i));
        const int feature = min(first_feature + at.x, features - 1), input = step * kStep + at.y;
        return kTransposed ? dequantizer.scale_index(w, stack_row(w, rows.expert, input), feature)
                           : dequantizer.scale_index(w, stack_row(w, rows.expert, feature), input);
      });
    };
    auto store_scales = [&](int panel) {
      scales.dequantize(w, dequantizer.tables());
#pragma unroll
      for (int i = 0; i < kPanelSteps; ++i)
        shared.scales[panel][threadIdx.x % kPanelSteps][Stage::scale_slot(scale_item(i))] =
            T(scales.values[i].at[0] * Dequant::kScaleFactor);
    };

    // wgmma may still be reading the last step's stage.
    constexpr int kAhead = kStages - (wgmma::kAvailable ? 2 : 1);
    dequantizer.request(w);
    request_scales(0);
#pragma unroll
    for (int step = 0; step < kAhead; ++step) fetch(step, step);
    dequantizer.prepare();
    __syncthreads();
    dequantizer.start();
    store_scales(0);

    Operands operands[2];
    int stage = 0, next_stage = kAhead;
    for (int start = 0, panel = 0; start < steps; start += kPanelSteps, panel ^= 1) {
      request_scales(start + kPanelSteps);
#pragma unroll 1
      for (int step = start; step < min(start + kPanelSteps, steps); ++step) {
        await_copies<kAhead - 1>();
        publish_inputs();
#pragma unroll
        for (int half_step = 0; half_step < 2; ++half_step) {
          Stage::read(operands[half_step], dequantizer, shared.weights[stage],
                      shared.scales[panel][step - start], half_step);
          multiply<T, kTokens>(sums, operands[half_step], shared_address(shared.x[stage]),
                               half_step);
          if (half_step == 0) fetch(step + kAhead, next_stage);
        }
        stage = stage + 1 == kStages ? 0 : stage + 1;
        next_stage = next_stage + 1 == kStages ? 0 : next_stage + 1;
      }
      store_scales(panel ^ 1);
    }
    finish_products<kTokens>(sums);
  }

  template <class Out, int kWidth>
  __device__ static void write(const Sums& sums, void* out, const Matmul& p, const Rows& rows,
                               int warp_feature) {
    const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4, features = feature_count(p);
#pragma unroll
    for (int first = 0; first < 4; first += kWidth) {
      const int feature = warp_feature + Stage::feature(g, first / 2, first % 2);
      if (feature >= features) break;
      float bias[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        bias[i] = !kTakesBias || blockIdx.z ? 0.f : load_bias(p, rows.expert, feature + i);
      const int lane_token = rows.first + 2 * q;
      Out* column = static_cast<Out*>(out) + int64_t(lane_token) * features + feature;
#pragma unroll
      for (int t = 0; t < kTokens / 4; ++t) {
        const int token = t / 2 * 8 + t % 2;
        float values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          values[i] = sums[(first + i) / 2][t / 2 * 4 + (first + i) % 2 * 2 + t % 2] + bias[i];
        if (lane_token + token >= rows.end) continue;
        if constexpr (kGrouped)
          store_as<Out, kWidth>(out, int64_t(rows.row(lane_token + token)) * features + feature,
                                values);
        else store_as<Out, kWidth>(column, token * features, values);
      }
    }
  }

  template <class Out>
  __device__ static void write(const Sums& sums, void* out, const Matmul& p, const Rows& rows,
                               int warp_feature) {
    if (kTransposed || feature_count(p) % Stage::kAdjacent == 0)
      write<Out, Stage::kAdjacent>(sums, out, p, rows, warp_feature);
    else write<Out, 1>(sums, out, p, rows, warp_feature);
  }
};

// The blocks that the tuning expects an SM to hold. Left to itself, the compiler spills to
// make room for more on the mma path. 0 leaves it to itself.
constexpr int resident_blocks(int tokens) {
  return wgmma::kAvailable ? 0 : tokens == 32 ? 3 : tokens == 64 ? 2 : 1;
}

template <class T, int kBits, bool kTransposed, int kTokens, int kWarps, int kStages, bool kGrouped>
__global__ void __launch_bounds__(32 * kWarps, resident_blocks(kTokens)) tiled_kernel(Matmul p) {
  using S = Tiled<T, kBits, kTransposed, kTokens, kWarps, kStages, kGrouped>;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  if constexpr (kGrouped) await_inputs(p);  // the routing says which weights to read
  const typename S::Rows rows(p, blockIdx.x);
  const int first_feature = blockIdx.y * S::kFeatures;
  const int warp_feature = first_feature + threadIdx.x / 32 * 32;
  if constexpr (kGrouped)
    if (skip_unrouted(rows, p, destination(p), p.splits > 1 ? Dtype::float32 : p.out_dtype,
                      first_feature, S::kFeatures))
      return;

  typename S::Sums sums;  // `= {}` is a loop too long to unroll, which would put them in memory
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) sums[0][i] = sums[1][i] = 0;
  if constexpr (!kGrouped) {
    if (p.rank) S::Stage::prefetch_up(p, first_feature);
    await_inputs(p);
  }
  S::accumulate(sums, shared, p, rows, first_feature);
  await_xa(p);
  add_adapter<T, typename S::Stage, S::kThreads>(sums, shared.x[0], p, rows, warp_feature);

  void* out = destination(p);
  if (p.splits > 1 || p.out_dtype == Dtype::float32)
    S::template write<float>(sums, out, p, rows, warp_feature);
  else S::template write<T>(sums, out, p, rows, warp_feature);
}

constexpr int kSumThreads = 256;

// The end of split-K, in a fixed order so that results repeat.
template <int kWidth>
__global__ void __launch_bounds__(kSumThreads) sum_splits_kernel(Matmul p, int64_t count) {
  await_previous_kernel();
  admit_next_kernel();
  const int64_t at = (int64_t(blockIdx.x) * kSumThreads + threadIdx.x) * kWidth;
  if (at >= count) return;
  float sums[kWidth] = {};
#pragma unroll 8
  for (int split = 0; split < p.splits; ++split) {
    const auto part =
        *reinterpret_cast<const Vector<float, kWidth>*>(p.partial + split * count + at);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] += part.at[i];
  }
  store<kWidth>(p.out, p.out_dtype, at, sums);
}

void sum_splits(const Matmul& p, int64_t count, Stream stream) {
  if (count % 4 == 0)
    launch<sum_splits_kernel<4>>(ceil_div(count, 4 * kSumThreads), kSumThreads, 0, stream, p,
                                 count);
  else launch<sum_splits_kernel<1>>(ceil_div(count, kSumThreads), kSumThreads, 0, stream, p, count);
}

template <class T, int kBits, bool kTransposed, int kTokens, int kWarps, int kStages,
          bool kGrouped = false>
bool try_launch(const Matmul& p, Stream stream) {
  using S = Tiled<T, kBits, kTransposed, kTokens, kWarps, kStages, kGrouped>;
  if ((p.groups.count > 0) != kGrouped || p.transposed != kTransposed ||
      !p.tile.is(S::kFeatures, kTokens, kWarps))
    return false;
  const int features = kTransposed ? p.weight.in_features : p.weight.out_features;
  // Tokens first: blocks that run together then share weights in the L2.
  const dim3 grid(S::Rows::count(p), ceil_div(features, S::kFeatures), p.splits);
  launch<tiled_kernel<T, kBits, kTransposed, kTokens, kWarps, kStages, kGrouped>>(
      grid, S::kThreads, sizeof(typename S::Shared), stream, p);
  if (p.splits > 1) sum_splits(p, int64_t(p.rows) * features, stream);
  return true;
}

}  // namespace

void tiled_matmul(const Matmul& p, Stream stream) {
  for_16_bit_dtype(p.x_dtype, [&](auto zero) {
    for_bits(p.weight, [&](auto bits) {
      using T = decltype(zero);
      constexpr int kBits = decltype(bits)::value;
      constexpr int kWideStages = kBits == 4 ? 5 : 4;  // what fits an A100
      const bool launched = try_launch<T, kBits, false, 32, 4, 4>(p, stream) ||
                            try_launch<T, kBits, false, 64, 4, 5>(p, stream) ||
                            try_launch<T, kBits, false, 128, 4, 5>(p, stream) ||
                            try_launch<T, kBits, false, 128, 8, kWideStages>(p, stream) ||
                            try_launch<T, kBits, true, 64, 4, 5>(p, stream) ||
                            try_launch<T, kBits, true, 128, 8, kWideStages>(p, stream) ||
                            try_launch<T, kBits, false, 32, 4, 4, true>(p, stream) ||
                            try_launch<T, kBits, false, 64, 4, 5, true>(p, stream) ||
                            try_launch<T, kBits, true, 64, 4, 5, true>(p, stream);
      if (!launched) throw std::runtime_error("the tiled kernel has no such tile");
    });
  });
}

}  // namespace safeq
