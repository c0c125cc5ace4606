// The product for generation, bound by memory: packed bytes go from global memory to registers
// and on to the tensor cores.
//
// The weights are mma's left operand. The order of a sum is free, so a lane takes 16 consecutive
// bytes of a row and the matching run of activations, and nothing is repacked. A block owns a few
// output features of one segment, and its warps share out the inputs. One warp's chunk of 4-bit
// weights:
//
//   inputs                 0-31      32-63     64-95     96-127
//   features g and g + 8   lane 4g   4g + 1    4g + 2    4g + 3     16 bytes of each feature
//   token g                lane 4g   4g + 1    4g + 2    4g + 3     64 bytes of x
//
// Each mma then takes the next four inputs of every lane.
#include "gemv_scales.cuh"
#include "launch.cuh"
#include "matmul.cuh"

namespace safeq {
namespace {

constexpr int kMostXaSplits = 4;

// Zero past the last token or rank.
template <class Rows>
__device__ inline uint32_t load_xa(const Matmul& p, const Rows& rows, int token, int rank) {
  const uint32_t first = rows.row(token) * p.rank + rank, stride = p.rows * p.rank;
  const int splits = token < rows.end && rank < p.rank ? p.xa_splits : 0;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kMostXaSplits; ++i)
    sum += i < splits ? __ldcg(p.xa + (first + i * stride)) : 0.f;
  return to_tf32(sum);
}

// The lane's share of mma's left operand from B. Past the matrix's edge it repeats the edge.
template <class AdapterT, int kTokens, bool kGrouped>
__device__ inline void load_b(uint32_t (&operand)[4], const Matmul& p,
                              const RowTile<kTokens, kGrouped>& rows, const AdapterT* B,
                              int feature, int rank) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t row = min(feature + i % 2 * 8, p.weight.out_features - 1);
    const int column = min(rank + i / 2 * 4, p.rank - 1);
    if constexpr (kGrouped)
      operand[i] = to_tf32(load_expert_b(B, p.groups, rows.expert, row, column));
    else operand[i] = to_tf32(B[row * p.rank + column]);
  }
}

// A block has kTiles of 16 features and kOctets of 8 tokens. A warp keeps kDepth chunks in flight.
template <class T, int kBits, int kTiles, int kOctets, int kWarps, int kDepth>
struct Gemv {
  static constexpr int kFeatures = 16 * kTiles, kTokens = 8 * kOctets, kThreads = 32 * kWarps;
  static constexpr int kRun = 128 / kBits;  // weights in a lane's 16 bytes
  static constexpr int kChunk = 4 * kRun;   // inputs that a warp takes at once
  static constexpr int kPairsInWord = 16 / kBits;
  static constexpr bool kGates = kTiles * kOctets < 8;  // the largest tile would spill
  using Dequant = Dequantizer<T, kBits, kThreads>;
  using BlockScales = Scales<T, kBits, 2 * kTiles, kThreads>;
  using Partial = float[kWarps][kTokens][kFeatures + 4];

  union alignas(16) Shared {  // the scales follow
    typename Dequant::Shared dequantizer;
    Partial partial;
  };

  struct Chunk {
    Vector<uint32_t, 4> weights[kTiles][2];
    Vector<uint32_t, 4> x[kOctets][kRun / 8];
  };
};

// One block's features of one product. With an activation, `out` holds their gate so far.
template <class T, int kBits, int kTiles, int kOctets, int kWarps, int kDepth, bool kGrouped>
__device__ __forceinline__ void multiply_features(const Segments& all, Share share,
                                                  Activation activation) {
  using S = Gemv<T, kBits, kTiles, kOctets, kWarps, kDepth>;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  typename S::Dequant dequantizer(shared.dequantizer);

  const Matmul &common = all.segments[0], &p = all.segments[share.segment];
  const Weight w = all.weight(share.segment);
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  // Or the compiler keeps the block's number in a register as well, and spills.
  const int first_feature = afresh(share.block * S::kFeatures);
  if constexpr (kGrouped) await_inputs(p);  // the routing says which weights to read
  const RowTile<S::kTokens, kGrouped> rows(common, blockIdx.y);
  if constexpr (kGrouped)
    if (skip_unrouted(rows, p, p.out, p.out_dtype, first_feature, S::kFeatures)) return;
  const int features = min(S::kFeatures, w.out_features - first_feature);
  const int k = w.in_features, row_bytes = k / 8 * kBits;
  const uint8_t* weights = w.data + int64_t(stack_row(w, rows.expert, first_feature)) * row_bytes;
  static_assert(!kGrouped || kOctets == 1, "a lane's rows of x must lie eight apart");
  const T* x = static_cast<const T*>(common.x) + int64_t(rows.x_row(rows.first + g)) * k;

  // `input` is the lane's first; past the last one, it multiplies by a scale of zero.
  auto fetch_weights = [&](typename S::Chunk& chunk, int tile, uint32_t input) {
    if (input < k)
#pragma unroll
      for (int h = 0; h < 2; ++h)
        chunk.weights[tile][h] = bits_as<Vector<uint32_t, 4>>(
            load_streaming(weights + (min(16 * tile + 8 * h + g, features - 1) * row_bytes +
                                      input / (8 / kBits))));
  };
  auto fetch_x = [&](typename S::Chunk& chunk, int input) {
#pragma unroll
    for (int n = 0; n < kOctets; ++n)
      if (input < k && rows.first + 8 * n + g < rows.end)
#pragma unroll
        for (int i = 0; i < S::kRun / 8; ++i)
          chunk.x[n][i] = reinterpret_cast<const Vector<uint32_t, 4>*>(x + 8 * n * k + input)[i];
  };

  typename S::BlockScales scales(w, &shared + 1, rows.expert, first_feature, features);
  if constexpr (!kGrouped) {
    prefetch_b(p, first_feature, features);
    if (!p.projects && !blockIdx.y && activation == Activation::none)
      prefetch_weights(w, share.block, share.blocks);
    await_inputs(p);
  }

  // The small loads go first, or they would queue behind the weights.
  dequantizer.request(w);
  scales.request();

  constexpr int kStride = kWarps * S::kChunk;
  const int first_input = warp * S::kChunk + q * S::kRun;
  typename S::Chunk ring[kDepth] = {};
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    fetch_x(ring[d], first_input + d * kStride);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      fetch_weights(ring[d], tile, first_input + d * kStride);
  }

  const float bias = load_bias(p, rows.expert, first_feature + threadIdx.x % S::kFeatures);
  dequantizer.prepare();
  scales.finish(dequantizer.tables());
  dequantizer.start();

  float sums[kTiles][kOctets][4] = {};
  for (int base = warp * S::kChunk; base < k; base += kDepth * kStride) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (base + d * kStride >= k) break;
      const int input = base + d * kStride + q * S::kRun;
      auto& chunk = ring[d];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        uint32_t scale[2] = {};
        if (input < k)
          scale[0] = scales.pair(2 * tile, input), scale[1] = scales.pair(2 * tile + 1, input);
#pragma unroll
        for (int pair = 0; pair < S::kRun / 2; pair += 2) {
          uint32_t operand[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int at = pair + i / 2;
            const uint32_t word = chunk.weights[tile][i % 2].at[at / S::kPairsInWord];
            operand[i] =
                multiply_pairs<T>(dequantizer.pair(word, at % S::kPairsInWord), scale[i % 2]);
          }
#pragma unroll
          for (int n = 0; n < kOctets; ++n)
            mma<T>(sums[tile][n], operand, chunk.x[n][pair / 4].at[pair % 4],
                   chunk.x[n][pair / 4].at[pair % 4 + 1]);
        }
        fetch_weights(chunk, tile, input + kDepth * kStride);
      }
      fetch_x(chunk, input + kDepth * kStride);
    }
  }

  // The adapter's ranks are more inputs to share out; the last warps had the fewest so far.
  for (int rank = (kWarps - 1 - warp) * 8; rank < p.rank; rank += kWarps * 8) {
    uint32_t up[kTiles][4], xa[kOctets][2];
    await_xa(p);
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i)
      xa[i / 2][i % 2] = load_xa(p, rows, rows.first + i / 2 * 8 + g, rank + q + i % 2 * 4);
    with_type(p.B, p.adapter_dtype, [&](auto B) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        load_b(up[tile], p, rows, B, first_feature + 16 * tile + g, rank + q);
    });
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
      for (int n = 0; n < kOctets; ++n) mma<float>(sums[tile][n], up[tile], xa[n][0], xa[n][1]);
  }

  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
#pragma unroll
    for (int n = 0; n < kOctets; ++n)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        shared.partial[warp][8 * n + 2 * q + i % 2][16 * tile + i / 2 * 8 + g] = sums[tile][n][i];
  __syncthreads();
  static_assert(S::kThreads % S::kFeatures == 0, "a thread keeps one feature's bias");
  const int feature = threadIdx.x % S::kFeatures, tokens = min(S::kTokens, rows.end - rows.first);
  if (feature >= features) return;
  for (int token = threadIdx.x / S::kFeatures; token < tokens;
       token += S::kThreads / S::kFeatures) {
    float sum = bias;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) sum += shared.partial[i][token][feature];
    const int64_t at =
        int64_t(rows.row(rows.first + token)) * w.out_features + first_feature + feature;
    if (activation != Activation::none) {
      float gate;
      with_type(p.out, p.out_dtype, [&](auto out) { gate = out[at]; });
      sum = gated(gate, sum, activation, p.out_dtype);
    }
    store<1>(p.out, p.out_dtype, at, &sum);
  }
}

// With an activation, a block takes its features of the gate and then the same ones of the other
// product. Each thread reads back only what it wrote itself.
template <class T, int kBits, int kTiles, int kOctets, int kWarps, int kDepth, bool kGrouped>
__global__ void __launch_bounds__(32 * kWarps, 16 / kWarps)
    gemv_kernel(const __grid_constant__ Segments all) {
  constexpr auto multiply = multiply_features<T, kBits, kTiles, kOctets, kWarps, kDepth, kGrouped>;
  const Share share = all.share<kGrouped>(blockIdx.x);
  multiply(all, share, Activation::none);
  // As a loop over the two, the compiler would keep more in registers than there is room for.
  if constexpr (!kGrouped && Gemv<T, kBits, kTiles, kOctets, kWarps, kDepth>::kGates) {
    if (all.activation == Activation::none) return;
    __syncthreads();  // the next tables overwrite the partial sums
    multiply(all, {1, int(blockIdx.x), int(gridDim.x)}, all.activation);
  }
}

template <class T, int kBits, int kTiles, int kOctets, int kWarps, int kDepth,
          bool kGrouped = false>
bool try_launch(const Launch& given, Stream stream) {
  using S = Gemv<T, kBits, kTiles, kOctets, kWarps, kDepth>;
  const Matmul& p = given.segments[0];
  if ((p.groups.count > 0) != kGrouped || !p.tile.is(S::kFeatures, S::kTokens, kWarps))
    return false;
  const bool gates = given.activation != Activation::none;
  if (gates && !S::kGates) throw std::runtime_error("this tile applies no activation");
  const Segments all(
      given, [](const Matmul& p) { return ceil_div(p.weight.out_features, S::kFeatures); }, gates);
  const dim3 grid(all.blocks(), RowTile<S::kTokens, kGrouped>::count(p));
  const size_t shared_bytes = sizeof(typename S::Shared) + S::BlockScales::shared_bytes(p.weight);
  launch<gemv_kernel<T, kBits, kTiles, kOctets, kWarps, kDepth, kGrouped>>(
      grid, S::kThreads, shared_bytes, stream, all);
  return true;
}

}  // namespace

void gemv(const Launch& launch, Stream stream) {
  const Matmul& p = launch.segments[0];
  if (p.xa_splits > kMostXaSplits) throw std::runtime_error("too many splits of the projection");
  for_16_bit_dtype(p.x_dtype, [&](auto zero) {
    for_bits(p.weight, [&](auto bits) {
      using T = decltype(zero);
      constexpr int kBits = decltype(bits)::value;
      const bool launched = try_launch<T, kBits, 1, 1, 8, 2>(launch, stream) ||
                            try_launch<T, kBits, 2, 1, 4, 2>(launch, stream) ||
                            try_launch<T, kBits, 2, 1, 16, 1>(launch, stream) ||
                            try_launch<T, kBits, 4, 1, 8, 1>(launch, stream) ||
                            try_launch<T, kBits, 2, 2, 16, 1>(launch, stream) ||
                            try_launch<T, kBits, 4, 2, 8, 1>(launch, stream) ||
                            try_launch<T, kBits, 2, 1, 4, 2, true>(launch, stream) ||
                            try_launch<T, kBits, 4, 1, 8, 1, true>(launch, stream);
      if (!launched) throw std::runtime_error("the GEMV kernel has no such tile");
    });
  });
}

}  // namespace safeq
