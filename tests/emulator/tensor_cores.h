// The matrix instructions, with operands laid out among a warp's lanes as the PTX manual has them.
#pragma once

#include <cstdint>

namespace emulator {

enum class Element { tf32, float16, bfloat16 };

// mma.m16n8k16, or m16n8k8 for TF32.
void mma(Element element, float* c, const uint32_t* a, uint32_t b0, uint32_t b1);
// ldmatrix.x4
void load_matrices(uint32_t* registers, const void* row, bool transposed);

// A warp's quarter of wgmma.m64nNk16. It reads shared memory only in the wait that covers it.
void start_wgmma(Element element, int tokens, float* c, const uint32_t* a, uint64_t descriptor);
void commit_wgmma();
void await_wgmma(int pending);

}  // namespace emulator
