// The kernels, compiled for AVX512-BF16.
#include "kernels.h"

#pragma GCC push_options
#pragma GCC target("bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "avx512.h"
// These build on it.
#include "dequantize.h"
#include "fingerprint.h"
#include "matmul.h"
#include "multi_lora.h"
#include "norms.h"
#include "scale.h"
#include "token.h"
#pragma GCC pop_options

const safeq::Kernels safeq::kAvx512 = {
    dequantize_rows, matmul_rows,   row_norms,  scale_rows,  scale_rows_back,
    multi_lora_rows, rms_norm_rows, rope_heads, fingerprint,
};
