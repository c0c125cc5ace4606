// Stands in for csrc/wgmma.cuh.
#pragma once

#include "ptx.cuh"

namespace safeq::wgmma {

constexpr bool kAvailable = EMULATED_ARCH == 90;
constexpr int kOverlapping = 1;

inline uint64_t describe(uint32_t address) { return address >> 4 | (1024ull >> 4) << 32; }
inline void publish_shared() {}
inline void begin() {}
inline void commit() { emulator::commit_wgmma(); }
inline void pin(float*) {}

template <int kPending>
void await() {
  emulator::await_wgmma(kPending);
}

template <class T, int kTokens>
void multiply(float (&c)[kTokens / 2], const uint32_t (&a)[4], uint64_t b) {
  emulator::start_wgmma(kElement<T>, kTokens, c, a, b);
}

}  // namespace safeq::wgmma
