// The product for tens to hundreds of rows, forward and backward. Activations and packed bytes
// stream through shared memory; weights are dequantized in registers, as the tensor cores' left
// operand, and never exist in memory. Hopper multiplies with wgmma, older devices with mma.
#include "tiled_adapter.cuh"
#include "tiled_splits.cuh"
#include "tiled_stage.cuh"

namespace safeq {
namespace {

// With split-K, a block writes its float32 share, and `sum_splits` writes the output.
__device__ inline void* destination(const Matmul& p, int split) {
  return p.splits > 1 ? p.partial + int64_t(split) * p.rows * feature_count(p) : p.out;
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
    T scales[2][kPanelLayers][kFeatures + 8];
    typename Dequant::Shared dequantizer;
  };

  __device__ static void accumulate(Sums& sums, Shared& shared, const Matmul& p, const Weight& w,
                                    const Rows& rows, int first_feature, int split) {
    const int inputs = kTransposed ? w.out_features : w.in_features;
    const int features = kTransposed ? w.in_features : w.out_features;
    const int first_step = inputs / kStep * uint32_t(split) / p.splits;
    const int steps = inputs / kStep * uint32_t(split + 1) / p.splits - first_step;

    auto x = input_window<T, kThreads>(p, rows, inputs, first_step * kStep);
    auto weights = Stage::copier(w, rows.expert, first_feature, first_step * kStep);
    auto fetch = [&](int step, int stage) {
      if (step < steps) {
        x.copy_and_slide(shared_address(shared.x[stage]), kStep * sizeof(T));
        weights.copy_and_slide(shared_address(shared.weights[stage]), Stage::slide(weights));
      }
      commit_copies();
    };

    // Neighbouring lanes take successive layers, whose scales lie together going forward.
    const int halved = kBits == 4 && w.block_shift == 5, panel_steps = kPanelLayers >> halved;
    Dequant dequantizer(shared.dequantizer);
    ScaleLoads<kBits, kPanelLayers> scales;
    auto scale_item = [](int i) { return int(threadIdx.x + i * kThreads) / kPanelLayers; };
    auto request_scales = [&](int panel_start) {
      const int layer = threadIdx.x % kPanelLayers;
      const int step = first_step + min(panel_start + (layer >> halved), steps - 1);
      const int first = kTransposed ? first_feature : afresh(first_feature);
      scales.request(w, [&](int i) {
        const int2 at = Stage::scale_source(scale_item(i), layer & halved);
        const int feature = min(first + at.x, features - 1), input = step * kStep + at.y;
        return kTransposed ? dequantizer.scale_index(w, stack_row(w, rows.expert, input), feature)
                           : dequantizer.scale_index(w, stack_row(w, rows.expert, feature), input);
      });
    };
    auto store_scales = [&](int panel) {
      scales.dequantize(w, dequantizer.tables());
#pragma unroll
      for (int i = 0; i < kPanelLayers; ++i)
        shared.scales[panel][threadIdx.x % kPanelLayers][Stage::scale_slot(scale_item(i))] =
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
    for (int start = 0, panel = 0; start < steps; start += panel_steps, panel ^= 1) {
      request_scales(start + panel_steps);
#pragma unroll 1
      for (int step = start; step < min(start + panel_steps, steps); ++step) {
        await_copies<kAhead - 1>();
        publish_inputs();
#pragma unroll
        for (int half_step = 0; half_step < 2; ++half_step) {
          const int layer = ((step - start) << halved) + (Stage::half_run(half_step) & halved);
          Stage::read(operands[half_step], dequantizer, shared.weights[stage],
                      shared.scales[panel][layer], half_step);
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

// Blocks that run together share operands in the L2. They mostly take the same weights, for other
// tokens. But a narrow expert's are small, and its rows can be too many for the L2 to keep until
// their next features' turn. Gives the block's tile of tokens and its tile of features.
template <bool kGrouped>
__device__ inline int2 tile_of_block() {
  constexpr int kNarrowTiles = 32;
  if (!kGrouped || gridDim.y > kNarrowTiles) return {int(blockIdx.x), int(blockIdx.y)};
  const uint32_t block = blockIdx.y * gridDim.x + blockIdx.x;
  return {int(block / gridDim.y), int(block % gridDim.y)};
}

// What one block computes. Segments share out the features going forward. Transposed they are parts
// of one sum, and share out its splits.
struct Block {
  const Matmul& p;
  Weight weight;
  int first_feature, split;
};

template <int kFeatures, bool kTransposed, bool kGrouped>
__device__ inline Block this_block(const Segments& all) {
  const int tile = tile_of_block<kGrouped>().y;
  const Share share = all.share<kGrouped>(afresh(kTransposed ? blockIdx.z : tile));
  return {all.segments[share.segment], all.weight(share.segment),
          (kTransposed ? tile : share.block) * kFeatures,
          kTransposed ? share.block : int(blockIdx.z)};
}

template <class T, int kBits, bool kTransposed, int kTokens, int kWarps, int kStages, bool kGrouped>
__global__ void __launch_bounds__(32 * kWarps, resident_blocks(kTokens))
    tiled_kernel(const __grid_constant__ Segments all) {
  using S = Tiled<T, kBits, kTransposed, kTokens, kWarps, kStages, kGrouped>;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  if constexpr (kGrouped) await_inputs(all.segments[0]);  // the routing says which weights to read
  const typename S::Rows rows(all.segments[0], tile_of_block<kGrouped>().x);

  typename S::Sums sums;  // `= {}` is a loop too long to unroll, which would put them in memory
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) sums[0][i] = sums[1][i] = 0;
  // Or the compiler may move the zeros in among the products, and make each wait for the last.
  finish_products<kTokens>(sums);

  // Each stage works the block's place out again, since none has registers to keep it for the next.
  constexpr auto block = this_block<S::kFeatures, kTransposed, kGrouped>;
  const int warp_offset = threadIdx.x / 32 * 32;
  {
    const auto [p, w, first_feature, split] = block(all);
    if constexpr (kGrouped) {
      const Dtype dtype = p.splits > 1 ? Dtype::float32 : p.out_dtype;
      if (skip_unrouted(rows, p, destination(p, split), dtype, first_feature, S::kFeatures)) return;
    } else {
      if (p.rank) S::Stage::prefetch_up(p, first_feature);
      await_inputs(p);
    }
    S::accumulate(sums, shared, p, w, rows, first_feature, split);
  }
  {
    const auto [p, w, first_feature, split] = block(all);
    await_xa(p);
    add_adapter<T, typename S::Stage, S::kThreads>(sums, shared.x[0], p, rows,
                                                   first_feature + warp_offset, split);
  }
  const auto [p, w, first_feature, split] = block(all);
  void* out = destination(p, split);
  if (p.splits > 1 || p.out_dtype == Dtype::float32)
    S::template write<float>(sums, out, p, rows, first_feature + warp_offset);
  else S::template write<T>(sums, out, p, rows, first_feature + warp_offset);
}

template <class T, int kBits, bool kTransposed, int kTokens, int kWarps, int kStages,
          bool kGrouped = false>
bool try_launch(const Launch& given, Stream stream) {
  using S = Tiled<T, kBits, kTransposed, kTokens, kWarps, kStages, kGrouped>;
  const Matmul& p = given.segments[0];
  if ((p.groups.count > 0) != kGrouped || p.transposed != kTransposed ||
      !p.tile.is(S::kFeatures, kTokens, kWarps))
    return false;
  auto feature_tiles = [](const Matmul& p) { return ceil_div(feature_count(p), S::kFeatures); };
  const Segments all =
      kTransposed ? Segments(with_splits_dealt_out(given), [](const Matmul& p) { return p.splits; })
                  : Segments(given, feature_tiles);
  const dim3 grid(S::Rows::count(p), kTransposed ? feature_tiles(p) : all.blocks(), p.splits);
  launch<tiled_kernel<T, kBits, kTransposed, kTokens, kWarps, kStages, kGrouped>>(
      grid, S::kThreads, sizeof(typename S::Shared), stream, all);
  return true;
}

}  // namespace

void tiled_matmul(const Launch& launch, Stream stream) {
  const Matmul& p = launch.segments[0];
  if (p.splits == 1 && launch.activation != Activation::none)
    throw std::runtime_error("the tiled kernel applies an activation only after split-K");
  if (p.transposed && p.splits < launch.count)
    throw std::runtime_error("a transposed launch needs a split for each segment");
  for_16_bit_dtype(p.x_dtype, [&](auto zero) {
    for_bits(p.weight, [&](auto bits) {
      using T = decltype(zero);
      constexpr int kBits = decltype(bits)::value;
      constexpr int kWideStages = kBits == 4 ? 5 : 4;  // what fits an A100
      const bool launched = try_launch<T, kBits, false, 32, 4, 4>(launch, stream) ||
                            try_launch<T, kBits, false, 64, 4, 5>(launch, stream) ||
                            try_launch<T, kBits, false, 128, 4, 5>(launch, stream) ||
                            try_launch<T, kBits, false, 128, 8, kWideStages>(launch, stream) ||
                            try_launch<T, kBits, true, 64, 4, 5>(launch, stream) ||
                            try_launch<T, kBits, true, 128, 8, kWideStages>(launch, stream) ||
                            try_launch<T, kBits, false, 32, 4, 4, true>(launch, stream) ||
                            try_launch<T, kBits, false, 64, 4, 5, true>(launch, stream) ||
                            try_launch<T, kBits, true, 64, 4, 5, true>(launch, stream);
      if (!launched) throw std::runtime_error("the tiled kernel has no such tile");
    });
  });
  if (p.splits > 1) sum_splits(p.transposed ? Launch{{p}, 1} : launch, stream);
}

}  // namespace safeq
