// How the products of one launch share out its grid, and the gated activation that can join two.
#pragma once

#include "launch.cuh"
#include "values.cuh"

namespace safeq {

// A block's product, and its place among that product's blocks.
struct Share {
  int segment, block, blocks;
};

// A launch whose segments lie one after another along one axis of the grid. Kernels take it as a
// __grid_constant__, which they can index without making a copy in local memory.
struct Segments : Launch {
  int starts[kMostSegments + 1];

  // `blocks_of(p)` may be 0. With `in_turn`, the first segment's blocks go on to take the others.
  template <class Count>
  Segments(const Launch& launch, Count blocks_of, bool in_turn = false) : Launch(launch), starts{} {
    for (int i = 0; i < kMostSegments; ++i)
      starts[i + 1] = starts[i] + (i < (in_turn ? 1 : count) ? blocks_of(segments[i]) : 0);
  }

  int blocks() const { return starts[kMostSegments]; }

  // Experts never share a launch, so their kernels know the segment when they are compiled.
  template <bool kGrouped = false>
  __device__ Share share(int block) const {
    static_assert(kMostSegments == 3);
    if constexpr (kGrouped) return {0, block, starts[1]};
    const int segment = (block >= starts[1]) + (block >= starts[2]);
    return {segment, block - starts[segment], starts[segment + 1] - starts[segment]};
  }

  // What is common comes from the first segment: a constant at a fixed address needs no register.
  __device__ Weight weight(int segment) const {
    const Weight& own = segments[segment].weight;
    Weight w = segments[0].weight;
    w.data = own.data, w.scales = own.scales, w.tables = own.tables;
    w.out_features = own.out_features;
    return w;
  }
};

__device__ inline float rounded(float value, Dtype dtype) {
  if (dtype == Dtype::bfloat16) return bfloat16(value);
  return dtype == Dtype::float16 ? float(half(value)) : value;
}

// activation(gate) * up, rounded where separate operations would, so that a pass without gradients
// agrees with one that has them. tanh-GELU is SiLU with a cubic inside the sigmoid.
__device__ inline float gated(float gate, float up, Activation activation, Dtype dtype) {
  gate = rounded(gate, dtype);
  const float logit =
      activation == Activation::silu ? gate : 1.5957691f * gate * (1 + 0.044715f * gate * gate);
  return rounded(gate / (1 + expf(-logit)), dtype) * rounded(up, dtype);
}

}  // namespace safeq
