// The kernels, compiled for AVX512-BF16.
#include "kernels.h"

#pragma GCC push_options
#pragma GCC target("bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "avx512.h"
// These build on it.
#include "dequantize.h"
#include "multiply.h"
#pragma GCC pop_options

const safeq::Kernels safeq::kAvx512 = {dequantize_rows, multiply_rows};
