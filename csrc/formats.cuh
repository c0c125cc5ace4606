// bitsandbytes' formats: where a weight's scale is, and how bytes become tensor-core operands.
#pragma once

#include "values.cuh"

namespace safeq {

// Experts' rows follow each other in one weight. An ordinary weight is expert 0.
__device__ inline int stack_row(const Weight& w, int expert, int row) {
  return expert * w.out_features + row;
}

// kRuns runs of kRun consecutive scales, kept as loaded so that the loads' latency can pass
// before they are dequantized. A run starts on a multiple of its length.
template <int kBits, int kRuns, int kRun = 1>
struct ScaleLoads {
  using Indices = std::conditional_t<kRun == 4, uint32_t, uint8_t>;
  Vector<float, kRun> values[kRuns];  // if nested, only the first: the second-level scale
  uint32_t indices[kRuns];

  __device__ static bool nested(const Weight& w) { return kBits == 4 && w.nested_shift >= 0; }

  template <class Start>
  __device__ void request(const Weight& w, Start start_of_run) {
    uint32_t starts[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) starts[i] = start_of_run(i);
    if (nested(w)) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        indices[i] =
            *reinterpret_cast<const Indices*>(static_cast<const uint8_t*>(w.scales) + starts[i]);
        values[i].at[0] = (w.tables + kScaleScalesAt)[starts[i] >> w.nested_shift];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        values[i] = *reinterpret_cast<const Vector<float, kRun>*>(
            static_cast<const float*>(w.scales) + starts[i]);
    }
  }

  // Leaves the scales in `values`. `tables` is w.tables or a copy of its start.
  __device__ void dequantize(const Weight& w, const float* tables) {
    if (!nested(w)) return;
    const float offset = tables[kScaleOffsetAt];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const float outer = values[i].at[0];
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const uint32_t index = kRun == 1 ? indices[i] : __byte_perm(indices[i], 0, 0x4440 + j);
        // bitsandbytes rounds the product and the sum apart.
        values[i].at[j] = __fadd_rn(__fmul_rn(tables[kScaleCodebookAt + index], outer), offset);
      }
    }
  }
};

// bitsandbytes' float32 value of a word's i-th weight. Every lane calls this, with code value
// lane % 16: the warp holds the codebook twice, so a shuffle looks a nibble up without masking it.
__device__ inline float exact_4bit(float code, uint32_t word, int i, float scale) {
  return __fmul_rn(__shfl_sync(~0u, code, word >> 4 * (i ^ 1)), scale);
}

__device__ inline float exact_int8(int8_t value, float scale) {
  return __fmul_rn(__fmul_rn(value, scale), 1.f / 127);
}

// A dequantizer turns bytes into pairs of unscaled weights, with the help of some shared memory.
// Setting that up takes `request`, then `prepare`, then a barrier.
template <class T, int kBits, int kThreads>
struct Dequantizer;

template <class T, int kThreads>
struct Dequantizer<T, 4, kThreads> {
  // Byte -> pair of code values, with one copy a lane so that lookups never share a bank.
  struct Shared {
    uint4 pairs[256 * 8];
    float tables[kScaleScalesAt + 3];
  };
  static constexpr float kScaleFactor = 1;  // pair * scale * this is the weight
  static constexpr int kCopies = (kScaleScalesAt + kThreads - 1) / kThreads;

  Shared& shared;
  uint32_t lane_address;
  float code, copies[kCopies];

  __device__ explicit Dequantizer(Shared& memory) : shared(memory) {}

  __device__ void request(const Weight& w) {
    code = w.tables[threadIdx.x % 16];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      copies[i] =
          w.nested_shift < 0 ? 0.f : w.tables[min(int(threadIdx.x) + i * kThreads, kScaleOffsetAt)];
  }

  __device__ void prepare() {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      if (threadIdx.x + i * kThreads < kScaleScalesAt)
        shared.tables[threadIdx.x + i * kThreads] = copies[i];
    // bitsandbytes stores the even element in the high nibble.
    const float odd = __shfl_sync(~0u, code, threadIdx.x / 8 % 16);
#pragma unroll
    for (int i = 0; i < 2048 / kThreads; ++i) {
      const int at = threadIdx.x + i * kThreads;
      const uint32_t pair = pack<T>(__shfl_sync(~0u, code, at / 128), odd);
      shared.pairs[at] = make_uint4(pair, pair, pair, pair);
    }
  }

  // Call after the barrier: the lookups depend on this, which keeps them below it.
  __device__ void start() {
    lane_address = shared_address(shared.pairs) + threadIdx.x % 32 * 4;
    asm volatile("" : "+r"(lane_address)::"memory");
  }

  // For rows of whole runs of 32 weights. Counting those keeps the arithmetic in 32 bits.
  __device__ static uint32_t scale_index(const Weight& w, uint32_t row, uint32_t column) {
    return (row * (w.in_features >> 5) + column / 32) >> (w.block_shift - 5);
  }

  __device__ const float* tables() const { return shared.tables; }

  // The two weights of a word's byte. One dp4a picks the byte and makes it an address.
  __device__ uint32_t pair(uint32_t word, int byte) const {
    return load_shared_constant(__dp4a(word, 128u << 8 * byte, lane_address));
  }
};

template <class T, int kThreads>
struct Dequantizer<T, 8, kThreads> {
  struct Shared {};
  static constexpr float kScaleFactor = 64.f / 127;

  __device__ explicit Dequantizer(Shared&) {}
  __device__ void request(const Weight&) {}
  __device__ void prepare() {}
  __device__ void start() {}

  __device__ static uint32_t scale_index(const Weight&, int row, int) { return row; }
  __device__ const float* tables() const { return nullptr; }

  // Bytes 0 and 2, over 64 so that the scale stays clear of float16's subnormals. Beside a power
  // of two whose last place is 1/64, the low seven bits count up and the sign bit counts 2.
  __device__ static uint32_t alternate_bytes(uint32_t word) {
    constexpr uint32_t kPower = std::is_same_v<T, half> ? 0x4C004C00 : 0x40004000;
    return bits_as<uint32_t>(__hsub2(bits_as<Pair<T>>((word & 0x007F007F) | kPower),
                                     bits_as<Pair<T>>((word & 0x00800080) | kPower)));
  }

  // The two weights of a word's low or high half.
  __device__ uint32_t pair(uint32_t word, int half_word) const {
    return alternate_bytes(__byte_perm(word, 0, 0x0100 + 0x0202 * half_word));
  }
};

}  // namespace safeq
