// What the launchers take: pointers, sizes and a stream. safeq/backends/native.py vouches for them.
#pragma once

#include <cstdint>

namespace safeq {

enum class Dtype { float32, float16, bfloat16 };
enum class Layout { row, col32, col_turing, col_ampere };

// Positions in Weight::tables; safeq/weights/format.py has the same numbers.
constexpr int kScaleCodebookAt = 16, kScaleOffsetAt = 272, kScaleScalesAt = 273;

struct Weight {
  const uint8_t* data;
  const void* scales;
  const float* tables;
  int bits;  // 4 or 8
  int out_features, in_features;
  int block_shift;   // log2 of the weights per scale
  int nested_shift;  // log2 of the scales per second-level scale, or -1
  Layout layout;
};

// A block's share of a product.
struct Tile {
  int features, tokens, warps;
  bool is(int f, int t, int w) const { return features == f && tokens == t && warps == w; }
};

// Rows that each go to one expert of a stack. Expert e is the rows of `Weight` from
// e * out_features on, and has an A [rank, in_features] and a bias [out_features] of its own, each
// following the last expert's. Row i of `out` and `xa` comes from row i / fan_out of x.
struct Groups {
  int count;  // of experts; 0 for an ordinary weight
  int fan_out;
  const int32_t* experts;  // [rows]; a row whose expert is outside [0, count) becomes zeros
  // Both null for a few rows, which are then taken one by one. Otherwise expert e has the rows
  // order[offsets[e]] to order[offsets[e + 1] - 1], and those of no expert follow offsets[count].
  const int32_t *order, *offsets;
  int64_t b_expert_stride, b_feature_stride, b_rank_stride;  // peft interleaves the experts' B
};

// out = x W^T + xa B^T + bias, or if transposed, out = x W + xa A, with a bias only for groups.
struct Matmul {
  Weight weight;
  Groups groups;
  bool transposed;
  int rows;
  const void* x;
  const void* bias;  // may be null
  void* out;
  Dtype x_dtype, bias_dtype, out_dtype;

  int rank;  // 0 without an adapter
  const void *A, *B;
  Dtype adapter_dtype;
  float* xa;  // [xa_splits, rows, rank], to be summed over the splits
  int xa_splits;
  bool projects;  // xa = scaling * x A^T is still to be computed
  bool dithers;   // `fold` rounds without bias, rather than to the nearest value
  float scaling;

  Tile tile;
  int splits;      // split-K: blocks that share the sum over one tile's inputs
  float* partial;  // [splits, rows, features] if there are several
};

constexpr int kMostSegments = 3;
enum class Activation { none, silu, gelu_tanh };

// Products that share a launch. They have no groups, and differ only in their weight's tensors and
// out_features, bias, adapter, xa and `partial`, and going forward in `out`, or if transposed in x.
// Transposed, `out` is their sum. With an activation it is activation(first) * second.
struct Launch {
  Matmul segments[kMostSegments];
  int count;
  Activation activation;
};

using Stream = void*;

// Both backends have these. Each throws if it cannot launch.
void dequantize(const Weight& weight, void* out, Dtype dtype, Stream stream);
void matmul(const Matmul& m, Stream stream);
void shared_matmul(const Launch& launch, Stream stream);

// The rest is CUDA's alone.
// out = W + scaling B A, of which `m` gives the weight, the adapter and the output.
void fold(const Matmul& m, Stream stream);
void project(const Launch& launch, Stream stream);
void gemv(const Launch& launch, Stream stream);
void tiled_matmul(const Launch& launch, Stream stream);

// The architecture that the current device's code was compiled for (80, 90), or an exception.
int compiled_architecture();

// The CUDA that this was built with, and the newest that the driver supports: 12040 for 12.4.
int built_version();
int driver_version();

}  // namespace safeq
