"""The fused product for few and middling rows: decode, multiply, add the adapter and the bias."""

import triton
import triton.language as tl

from safeq.triton_kernels.decode import decode_tile
from safeq.triton_kernels.tiles import load_factor, load_tile, store_tile


@triton.jit(do_not_specialize=["M", "low_parts", "splits"])
def multiply_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    low_parts: tl.tensor,
    splits: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_SHIFT: tl.constexpr,
    NESTED_SHIFT: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr,
    RANK: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    FEATURES: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """out[split] = a share of x W^T + low up^T + bias, or if TRANSPOSED of x W + low up."""
    dtype: tl.constexpr = x.dtype.element_ty
    width = K if TRANSPOSED else N
    depth = N if TRANSPOSED else K
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    first_feature = tl.program_id(1) * FEATURES
    features = first_feature + tl.arange(0, FEATURES)
    split = tl.program_id(2)

    # The weights are the left operand, which the tensor cores can take from registers.
    # One token gains nothing from them, and keeps a sum for each input until the end.
    sums = tl.zeros((FEATURES, STEP if TOKENS == 1 else TOKENS), tl.float32)
    steps = tl.cdiv(depth, STEP)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        inputs = load_tile(x, tokens, step * STEP + tl.arange(0, STEP), M, depth)
        if TRANSPOSED:
            weights = decode_tile(
                data, scales, tables, step * STEP, first_feature, N, K,
                BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, STEP, FEATURES,
            ).trans()  # fmt: skip
        else:
            weights = decode_tile(
                data, scales, tables, first_feature, step * STEP, N, K,
                BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, FEATURES, STEP,
            )  # fmt: skip
        if TOKENS == 1:
            sums = tl.fma(weights, inputs.to(tl.float32), sums)
        else:
            sums = tl.dot(weights.to(dtype), inputs.trans(), sums, input_precision=PRECISION)
    result = tl.sum(sums, 1, keep_dims=True) if TOKENS == 1 else sums

    if RANK > 0:
        for first_rank in range(split * RANKS, RANK, splits * RANKS):
            ranks = first_rank + tl.arange(0, RANKS)
            factor = load_factor(up, features, ranks, width, RANK, TRANSPOSED)
            projected = tl.zeros((TOKENS, RANKS), tl.float32)
            for part in range(low_parts):
                projected += load_tile(low + part * M * RANK, tokens, ranks, M, RANK)
            if TOKENS == 1:
                result += tl.sum(factor.to(tl.float32) * projected, 1, keep_dims=True)
            else:
                result = tl.dot(
                    factor.to(MATH), projected.to(MATH).trans(), result, input_precision=PRECISION
                )
    if bias is not None:
        result += tl.load(bias + features, (features < width) & (split == 0), other=0).to(
            tl.float32
        )[:, None]
    store_tile(out + split.to(tl.int64) * M * width, tokens, features, M, width, result.trans())
