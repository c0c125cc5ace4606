// One step of the tiled product in shared memory: 64 inputs of the activations and of the packed
// weights. How it gets there, and how a warp reads its 32 features' operands from it.
#pragma once

#include "launch.cuh"
#include "matmul.cuh"
#include "tiled_mma.cuh"

namespace safeq {

constexpr int kStep = 64;
// Scales are loaded a panel at a time. A layer of it has one scale for each of a step's runs of 64
// weights. With blocks of 32, a step takes two layers: the runs' first halves, then their second.
constexpr int kPanelLayers = 8;

// Copies a window of kRows x kRowBytes that slides over a matrix. What lies outside the matrix is
// left as it was: it only reaches sums that are never stored.
template <int kRows, int kRowBytes, int kThreads>
struct Window {
  static constexpr int kChunks = kRowBytes / 16, kRowsAtOnce = kThreads / kChunks;
  static_assert(kRows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);
  const uint8_t* source;
  int pitch, target, rows_left;

  // `row` is the matrix row for this thread's first row of the window.
  __device__ Window(const void* corner, int pitch, int row, int rows, int bytes) : pitch(pitch) {
    const int chunk = threadIdx.x % kChunks;
    source = static_cast<const uint8_t*>(corner) + int64_t(row) * pitch + 16 * chunk;
    target = swizzled<kRowBytes>(threadIdx.x / kChunks, chunk);
    rows_left = 16 * chunk < bytes ? rows - row : 0;
  }

  __device__ void copy_and_slide(uint32_t stage, int distance) {
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce)
      copy_async(stage + target + row * kRowBytes, source + row * pitch, row < rows_left);
    source += distance;
  }
};

// The window over x when a tile's rows lie anywhere in it.
template <class T, int kTokens, int kThreads>
struct GatheredWindow {
  using Shape = Window<kTokens, kStep * sizeof(T), kThreads>;
  static constexpr int kCopies = kTokens / Shape::kRowsAtOnce;
  const uint8_t* sources[kCopies];
  int target, rows_left;

  __device__ GatheredWindow(const T* corner, int width, const RowTile<kTokens, true>& rows) {
    const int row = threadIdx.x / Shape::kChunks, chunk = threadIdx.x % Shape::kChunks;
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      sources[i] =
          reinterpret_cast<const uint8_t*>(
              corner + int64_t(rows.x_row(rows.first + row + i * Shape::kRowsAtOnce)) * width) +
          16 * chunk;
    target = swizzled<kStep * sizeof(T)>(row, chunk);
    rows_left = rows.end - rows.first - row;
  }

  __device__ void copy_and_slide(uint32_t stage, int distance) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = i * Shape::kRowsAtOnce;
      copy_async(stage + target + row * kStep * sizeof(T), sources[i], row < rows_left);
      sources[i] += distance;
    }
  }
};

// The window over a tile's rows of x, from `first_input` on.
template <class T, int kThreads, int kTokens, bool kGrouped>
__device__ inline auto input_window(const Matmul& p, const RowTile<kTokens, kGrouped>& rows,
                                    int inputs, int first_input) {
  const T* x = static_cast<const T*>(p.x);
  if constexpr (kGrouped)
    return GatheredWindow<T, kTokens, kThreads>(x + first_input, inputs, rows);
  else
    return Window<kTokens, kStep * sizeof(T), kThreads>(
        x + int64_t(rows.first) * inputs + first_input, inputs * sizeof(T), threadIdx.x / 8,
        rows.end - rows.first, kStep * sizeof(T));
}

template <class T, int kBits, bool kTransposed, int kFeatures>
struct WeightStage;

// y = x W^T: a row of the window is a feature.
template <class T, int kBits, int kFeatures>
struct WeightStage<T, kBits, false, kFeatures> {
  static constexpr int kRowBytes = kStep * kBits / 8;
  static constexpr int kAdjacent = 4;  // a lane's features that lie side by side
  using Copier = Window<kFeatures, kRowBytes, kFeatures>;

  // The warp's feature in operand tile `tile`, row g + 8 * h. `copier` deals the rows out so that a
  // lane's four features are neighbours, and it can store them at once:
  //
  //   row of the window   g       8 + g    16 + g   24 + g
  //   tile, h             0, 0    0, 1     1, 0     1, 1
  //   feature             4g      4g + 1   4g + 2   4g + 3
  __device__ static int feature(int g, int tile, int h) { return 4 * g + 2 * tile + h; }

  __device__ static Copier copier(const Weight& w, int expert, int first_feature, int first_input) {
    const int pitch = w.in_features / 8 * kBits, slot = threadIdx.x / Copier::kChunks;
    const int row = slot / 32 * 32 + feature(slot % 8, slot % 32 / 16, slot % 16 / 8);
    return {w.data + int64_t(stack_row(w, expert, first_feature)) * pitch + first_input / 8 * kBits,
            pitch, row, w.out_features - first_feature, kRowBytes};
  }

  __device__ static int slide(const Copier&) { return kRowBytes; }

  // A layer has kFeatures scales. Where the i-th comes from, as (feature, input), and goes.
  __device__ static int2 scale_source(int i, int half_run) { return {i, 32 * half_run}; }
  __device__ static int scale_slot(int i) { return i; }

  // The half of their runs that the weights of a warp's `read` lie in.
  __device__ static int half_run(int half_step) { return half_step; }

  __device__ static void prefetch_up(const Matmul& p, int first_feature) {
    prefetch_b(p, first_feature, min(kFeatures, p.weight.out_features - first_feature));
  }

  // Eight ranks of B for each of the lane's four features.
  template <int kTokens, bool kGrouped>
  __device__ static void load_up(float (&up)[4][8], const Matmul& p,
                                 const RowTile<kTokens, kGrouped>& rows, int warp_feature,
                                 int rank) {
    with_type(p.B, p.adapter_dtype, [&](auto B) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = min(warp_feature + feature(threadIdx.x % 32 / 4, i / 2, i % 2),
                            p.weight.out_features - 1);
        if constexpr (kGrouped) {
#pragma unroll
          for (int j = 0; j < 8; ++j)
            up[i][j] = load_expert_b(B, p.groups, rows.expert, row, min(rank + j, p.rank - 1));
        } else {
          load_as_floats<8>(up[i], B, int64_t(row) * p.rank + rank);
        }
      }
    });
  }

  template <class Dequant>
  __device__ static void read(Operands& operands, const Dequant& dequantizer, const uint8_t* stage,
                              const T* scales, int half_step) {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    const uint2 four = reinterpret_cast<const uint2*>(scales)[8 * warp + g];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t scale = __byte_perm(four.x, four.y, 0x1010 + 0x2222 * i);
      const int row = 32 * warp + 8 * i + g;
      Vector<uint32_t, 4> words;  // one for each eight inputs
      if constexpr (kBits == 4) {
        words = *reinterpret_cast<const Vector<uint32_t, 4>*>(stage +
                                                              swizzled<kRowBytes>(row, half_step));
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          words.at[j] = reinterpret_cast<const uint32_t*>(
              stage + swizzled<kRowBytes>(row, 2 * half_step + j / 2))[j % 2 * 2 + q / 2];
      }
#pragma unroll
      for (int j = 0; j < 4; ++j)
        operand(operands, i, j) =
            multiply_pairs<T>(dequantizer.pair(words.at[j], q % (16 / kBits)), scale);
    }
  }
};

// dx = dy W: a row of the window is an input, so an operand's pair comes from two rows.
template <class T, int kBits, int kFeatures>
struct WeightStage<T, kBits, true, kFeatures> {
  static constexpr int kRowBytes = kFeatures * kBits / 8;
  static constexpr int kAdjacent = 16 / kBits;
  static constexpr int kBlocks = kFeatures / 64;
  using Copier = Window<kStep, kRowBytes, kFeatures>;

  __device__ static int feature(int g, int tile, int h) {
    return kBits == 4 ? 4 * g + 2 * tile + h : 16 * tile + 2 * g + h;
  }

  __device__ static Copier copier(const Weight& w, int expert, int first_feature, int first_input) {
    const int pitch = w.in_features / 8 * kBits, skipped = first_feature / 8 * kBits;
    return {w.data + int64_t(stack_row(w, expert, first_input)) * pitch + skipped, pitch,
            int(threadIdx.x) / Copier::kChunks, kStep, pitch - skipped};
  }

  __device__ static int slide(const Copier& copier) { return kStep * copier.pitch; }

  __device__ static int2 scale_source(int i, int half_run) {
    return {i % kBlocks * 64 + 32 * half_run, i / kBlocks};
  }

  __device__ static int half_run(int) { return threadIdx.x / 32 % 2; }

  // In the order that lets lane 4g + q load its four pairs at once. It needs the scales of inputs
  // 8j + 2q + h for j < 4 and h < 2, so j and q change places:
  //
  //   bit      5      4  3    2  1    0
  //   input    half   j  j    q  q    h
  //   slot     half   q  q    j  j    h
  __device__ static int scale_slot(int i) {
    const int input = i / kBlocks;
    return i % kBlocks * 64 + (input & 33) + (input & 6) * 4 + (input & 24) / 4;
  }

  __device__ static void prefetch_up(const Matmul& p, int first_feature) {
    const int rank = threadIdx.x % 32, column = first_feature + threadIdx.x / 32 * 32,
              k = p.weight.in_features;
    if (rank < p.rank && column < k)
      prefetch_to_l2(static_cast<const char*>(p.A) +
                     (int64_t(rank) * k + column) * adapter_bytes(p));
  }

  // Eight ranks of A for each of the lane's four features.
  template <int kTokens, bool kGrouped>
  __device__ static void load_up(float (&up)[4][8], const Matmul& p,
                                 const RowTile<kTokens, kGrouped>& rows, int warp_feature,
                                 int rank) {
    const int k = p.weight.in_features;
    with_type(p.A, p.adapter_dtype, [&](auto A) {
#pragma unroll
      for (int first = 0; first < 4; first += kAdjacent) {
        const int column =
            min(warp_feature + feature(threadIdx.x % 32 / 4, first / 2, 0), k - kAdjacent);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const int row = kGrouped ? rows.expert * p.rank + min(rank + j, p.rank - 1) : rank + j;
          float run[kAdjacent];
          load_as_floats<kAdjacent>(run, A, int64_t(row) * k + column);
#pragma unroll
          for (int i = 0; i < kAdjacent; ++i) up[first + i][j] = run[i];
        }
      }
    });
  }

  template <class Dequant>
  __device__ static void read(Operands& operands, const Dequant& dequantizer, const uint8_t* stage,
                              const T* scales, int half_step) {
    const int warp = threadIdx.x / 32, row = 32 * half_step + threadIdx.x % 32;
    const auto scale = reinterpret_cast<const Vector<uint32_t, 4>*>(
        scales)[warp / 2 * 8 + 4 * half_step + threadIdx.x % 4];
    constexpr int kChunks = kBits / 4;
    uint32_t words[kChunks][4];  // two bytes of one row, then the same two of the next
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      load_matrices<true>(words[c],
                          shared_address(stage) + swizzled<kRowBytes>(row, kChunks * warp + c));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (kBits == 4) {
        // Swap nibbles between the rows, so that each byte holds one feature of both. With the
        // features a to d, in capitals for the second row, and the high nibble first:
        //
        //   byte     3    2    1    0
        //   before   CD   AB   cd   ab
        //   after    dD   bB   cC   aA
        const uint32_t difference = (words[0][j] ^ words[0][j] >> 20) & 0x0F0F;
        words[0][j] ^= difference * 0x100001;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t pair;
        if constexpr (kBits == 4) pair = dequantizer.pair(words[0][j], i / 2 + i % 2 * 2);
        else pair = dequantizer.alternate_bytes(words[i / 2][j] >> i % 2 * 8);
        operand(operands, i, j) = multiply_pairs<T>(pair, scale.at[j]);
      }
    }
  }
};

}  // namespace safeq
