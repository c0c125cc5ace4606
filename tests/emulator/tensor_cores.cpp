#include "tensor_cores.h"

#include <deque>

#include "machine.h"

namespace emulator {
namespace {

float decode(Element element, uint32_t bits) {
  if (element == Element::float16) return __builtin_bit_cast(_Float16, uint16_t(bits));
  return __builtin_bit_cast(float, element == Element::tf32 ? bits & ~0x1FFFu : bits << 16);
}

// Lane 4g + q's register for the `half`-th half of the sum: inputs 2q and 2q + 1 of it, or in TF32,
// which leaves the odd places empty, input q.
void place(Element element, uint32_t word, int lane, int half, float* inputs, int stride) {
  float* at = inputs + (8 * half + lane % 4 * 2) * stride;
  at[0] = decode(element, word);
  at[stride] = element == Element::tf32 ? 0 : decode(element, word >> 16);
}

struct Lane {
  Element element;
  float* c;
  const uint32_t* a;
  uint32_t b[2];
  int tokens;
  uint64_t descriptor;
};

// The left operand, and where the warp's sums are.
struct Left {
  Lane first;
  float a[16][16];
  float* c[32];

  explicit Left(void* const* lanes) : first(*static_cast<Lane*>(lanes[0])) {
    for (int lane = 0; lane < 32; ++lane) {
      const Lane& own = *static_cast<Lane*>(lanes[lane]);
      c[lane] = own.c;
      for (int i = 0; i < 4; ++i)
        place(own.element, own.a[i], lane, i / 2, a[lane / 4 + i % 2 * 8], 1);
    }
  }

  // Adds a b to the sums of tokens 8 * `group` and on.
  void multiply(const float (&b)[16][8], int group) const {
    for (int row = 0; row < 16; ++row) {
      float sums[8] = {};
      for (int k = 0; k < 16; ++k)
        for (int n = 0; n < 8; ++n) sums[n] += a[row][k] * b[k][n];
      for (int n = 0; n < 8; ++n)
        c[row % 8 * 4 + n / 2][4 * group + row / 8 * 2 + n % 2] += sums[n];
    }
  }
};

struct Queue {
  std::deque<std::pair<int, Left>> products;  // by group
  int groups = 0;
} queues[32];

// The right operand has a token a row, in the 128-byte swizzle.
void finish(const Left& left) {
  const uint64_t descriptor = left.first.descriptor;
  const uint32_t start = (descriptor & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  for (int group = 0; group < left.first.tokens / 8; ++group) {
    float b[16][8];
    for (int n = 0; n < 8; ++n)
      for (int k = 0; k < 16; ++k) {
        const uint32_t address = start + group * stride + 128 * n + 2 * k;
        const uint8_t* swizzled = shared + (address ^ (address >> 7 & 7) << 4);
        b[k][n] = decode(left.first.element, *reinterpret_cast<const uint16_t*>(swizzled));
      }
    left.multiply(b, group);
  }
}

}  // namespace

void mma(Element element, float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Lane own{element, c, a, {b0, b1}};
  with_warp(&own, [](void* const* lanes) {
    float b[16][8];
    for (int lane = 0; lane < 32; ++lane) {
      const Lane& own = *static_cast<Lane*>(lanes[lane]);
      for (int i = 0; i < 2; ++i) place(own.element, own.b[i], lane, i, &b[0][lane / 4], 8);
    }
    Left(lanes).multiply(b, 0);
  });
}

void load_matrices(uint32_t* registers, const void* row, bool transposed) {
  struct Load {
    uint4 row;
    uint32_t* registers;
    bool transposed;
  } own{*static_cast<const uint4*>(row), registers, transposed};
  with_warp(&own, [](void* const* lanes) {
    const auto all = reinterpret_cast<Load* const*>(lanes);
    for (int lane = 0; lane < 32; ++lane)
      for (int matrix = 0; matrix < 4; ++matrix) {
        auto value = [&](int h) -> uint32_t {
          int row = lane / 4, column = lane % 4 * 2 + h;
          if (all[lane]->transposed) std::swap(row, column);
          return reinterpret_cast<const uint16_t*>(&all[8 * matrix + row]->row)[column];
        };
        all[lane]->registers[matrix] = value(0) | value(1) << 16;
      }
  });
}

void start_wgmma(Element element, int tokens, float* c, const uint32_t* a, uint64_t descriptor) {
  Lane own{element, c, a, {}, tokens, descriptor};
  with_warp(&own, [](void* const* lanes) {
    Queue& queue = queues[threadIdx.x / 32];
    queue.products.emplace_back(queue.groups, Left(lanes));
  });
}

void commit_wgmma() {
  with_warp(nullptr, [](void* const*) { ++queues[threadIdx.x / 32].groups; });
}

void await_wgmma(int pending) {
  with_warp(&pending, [](void* const* lanes) {
    auto& [products, groups] = queues[threadIdx.x / 32];
    for (; !products.empty() && products[0].first < groups - *static_cast<int*>(lanes[0]);
         products.pop_front())
      finish(products[0].second);
  });
}

}  // namespace emulator
