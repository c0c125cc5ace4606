// out = W + scaling B A, summed in float32 and rounded once, at about the cost of dequantizing.
//
// A block keeps 256 columns of A in shared memory and walks down the rows, 16 to a warp. Both the
// ranks and the columns are permuted on their way into mma, so that a lane loads four consecutive
// ranks of B and ends up with eight consecutive columns. The rank is a multiple of 4.
#include "formats.cuh"
#include "launch.cuh"

namespace safeq {
namespace {

constexpr int kThreads = 256, kColumns = 256, kGroups = kColumns / 32, kRowsAtOnce = kThreads / 2;

// mma's right operands for 16 ranks: [32 columns][two of their four tiles][lane][those two tiles].
using RankStep = uint2[kGroups][2][32][2];

template <class T>
__device__ inline void stage_a(RankStep* steps, const Matmul& p, int first_column) {
  const int k = p.weight.in_features, c = threadIdx.x, column = min(first_column + c, k - 1);
  const int tile = c % 8 / 2, g = c % 32 / 8 * 2 + c % 2;
  with_type(p.A, p.adapter_dtype, [&](auto A) {
    for (int step = 0; 16 * step < p.rank; ++step) {
      float a[16];
#pragma unroll
      for (int j = 0; j < 16; ++j)
        a[j] = 16 * step + j < p.rank ? float(A[int64_t(16 * step + j) * k + column]) : 0.f;
#pragma unroll
      for (int q = 0; q < 4; ++q)
        steps[step][c / 32][tile / 2][4 * g + q][tile % 2] = {pack<T>(a[4 * q], a[4 * q + 1]),
                                                              pack<T>(a[4 * q + 2], a[4 * q + 3])};
    }
  });
  __syncthreads();
}

// Rounds to one of T's two nearest values, with the odds that keep the mean: multiples of the
// golden ratio spread evenly over the bits that are lost.
template <class T>
__device__ inline float dithered(float value, uint32_t position) {
  constexpr int kLost = std::is_same_v<T, half> ? 13 : 16;
  const uint32_t bits = __float_as_uint(value) + (position * 0x9E3779B9u >> (32 - kLost));
  return value == value ? __uint_as_float(bits >> kLost << kLost) : value;  // NaN would carry over
}

template <class T, int kBits, int kSteps>
__global__ void __launch_bounds__(kThreads, 2) fold_kernel(Matmul p, int block_rows) {
  extern __shared__ uint4 memory[];
  auto steps = reinterpret_cast<RankStep*>(memory);
  const Weight& w = p.weight;
  const int n = w.out_features, k = w.in_features, lane = threadIdx.x % 32, g = lane / 4,
            q = lane % 4;
  const int first_column = blockIdx.x * kColumns, groups = min(kGroups, (k - first_column) / 32);
  const bool halved = kBits == 4 && w.block_shift == 5;
  await_previous_kernel();
  const float code = kBits == 4 ? w.tables[lane % 16] : 0.f;
  stage_a<T>(steps, p, first_column);

  const int end = min(int(blockIdx.y + 1) * block_rows, n);
  for (int first = blockIdx.y * block_rows + threadIdx.x / 32 * 16; first < end;
       first += kRowsAtOnce) {
    const int rows[2] = {min(first + g, n - 1), min(first + 8 + g, n - 1)};
    const int64_t starts[2] = {int64_t(rows[0]) * k + first_column + 8 * q,
                               int64_t(rows[1]) * k + first_column + 8 * q};

    // Lane q of a row loads the scales of its q-th run of 64 columns, one for each half.
    ScaleLoads<kBits, 2> scales[2];
    auto request_scales = [&](int half_run) {
      const int column = min(first_column + 64 * q + 32 * half_run, k - 1);
      scales[half_run].request(w, [&](int h) {
        return Dequantizer<T, kBits, kThreads>::scale_index(w, rows[h], column);
      });
    };
    request_scales(0);
    if (halved) request_scales(1);
    Vector<uint32_t, kBits / 4> packed[kGroups][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      if (i / 2 < groups)
        packed[i / 2][i % 2] = reinterpret_cast<const Vector<uint32_t, kBits / 4>*>(
            w.data)[(starts[i % 2] >> 3) + i / 2 * 4];
    uint32_t b[kSteps][4];
    with_type(p.B, p.adapter_dtype, [&](auto B) {
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        float four[4] = {};
        if (i / 2 * 16 + 4 * q < p.rank)
          load_as_floats<4>(four, B, int64_t(rows[i % 2]) * p.rank + i / 2 * 16 + 4 * q);
        b[i / 2][i % 2] = pack<T>(four[0], four[1]);
        b[i / 2][i % 2 + 2] = pack<T>(four[2], four[3]);
      }
    });
    scales[0].dequantize(w, w.tables);
    if (halved) scales[1].dequantize(w, w.tables);
    else scales[1] = scales[0];

#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group >= groups) break;
      float update[4][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (16 * step >= p.rank) break;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 a = *reinterpret_cast<const uint4*>(steps[step][group][i][lane]);
          mma<T>(update[2 * i], b[step], a.x, a.y);
          mma<T>(update[2 * i + 1], b[step], a.z, a.w);
        }
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const auto& words = packed[group][h].at;
        const float own = scales[group % 2].values[h].at[0],
                    scale = kBits == 4 ? __shfl_sync(~0u, own, group / 2, 4) : own;
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          if constexpr (kBits == 4) values[j] = exact_4bit(code, words[0], j, scale);
          else values[j] = exact_int8(words[j / 4] >> j % 4 * 8, scale);
        }
        auto adapted = [&](int j, float value) {
          return fmaf(update[j / 2][2 * h + j % 2], p.scaling, value);
        };
        if (p.dithers) {
#pragma unroll
          for (int j = 0; j < 8; ++j)
            values[j] = dithered<T>(adapted(j, float(T(values[j]))), starts[h] + 32 * group + j);
        } else {
#pragma unroll
          for (int j = 0; j < 8; ++j) values[j] = adapted(j, values[j]);
        }
        if (first + 8 * h + g < n) store_as<T, 8>(p.out, starts[h] + 32 * group, values);
      }
    }
  }
}

template <class T, int kBits, int kSteps>
bool try_launch(const Matmul& p, Stream stream) {
  if (p.rank > 16 * kSteps) return false;
  const dim3 grid(ceil_div(p.weight.in_features, kColumns),
                  ceil_div(p.weight.out_features, p.tile.features));
  launch<fold_kernel<T, kBits, kSteps>>(grid, kThreads, ceil_div(p.rank, 16) * sizeof(RankStep),
                                        stream, p, p.tile.features);
  return true;
}

}  // namespace

void fold(const Matmul& p, Stream stream) {
  for_16_bit_dtype(p.x_dtype, [&](auto zero) {
    for_bits(p.weight, [&](auto bits) {
      using T = decltype(zero);
      constexpr int kBits = decltype(bits)::value;
      if (!try_launch<T, kBits, 2>(p, stream) && !try_launch<T, kBits, 8>(p, stream))
        throw std::runtime_error("the rank is too large to fold");
    });
  });
}

}  // namespace safeq
