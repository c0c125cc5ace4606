"""The fused matmul for few and middling rows: dequantize, multiply, add the adapter and bias."""

import triton
import triton.language as tl

from safeq.triton_kernels.formats import dequantize_tile
from safeq.triton_kernels.groups import find_rows
from safeq.triton_kernels.tiles import load_factor, load_tile, narrow, store_tile, widen


@triton.jit(
    do_not_specialize=[
        "size",
        "fan_out",
        "up_expert",
        "up_feature",
        "up_rank",
        "M",
        "xa_splits",
        "splits",
    ]
)
def matmul_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    xa: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    fan_out: tl.tensor,
    up_expert: tl.tensor,
    up_feature: tl.tensor,
    up_rank: tl.tensor,
    M: tl.tensor,
    headroom: tl.tensor,
    xa_splits: tl.tensor,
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
    K_STEP: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """out[split] = a share of x W^T + xa up^T + bias, or if TRANSPOSED of x W + xa up.

    With groups (see groups.py), N is one expert's, and `up` has the strides that follow them.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    width = K if TRANSPOSED else N
    x_width = N if TRANSPOSED else K
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    first_feature = tl.program_id(1) * FEATURES
    features = first_feature + tl.arange(0, FEATURES)
    split = tl.program_id(2)
    sources, height, first_row = tokens, M, 0
    if experts is not None:
        expert, tokens, routed = find_rows(
            experts, order, offsets, size, tl.program_id(0), M, TOKENS
        )
        if tl.min(tokens) == M:
            return
        sources, height, first_row = tokens // fan_out, M // fan_out, expert * N
        if RANK > 0:
            up += expert.to(tl.int64) * up_expert
        if bias is not None:
            bias += expert * width

    # The weights are the left operand, which the tensor cores can take from registers.
    # One token gains nothing from them, and keeps a sum for each input until the end.
    sums = tl.zeros((FEATURES, K_STEP if TOKENS == 1 else TOKENS), tl.float32)
    steps = tl.cdiv(x_width, K_STEP)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        inputs = load_tile(x, sources, step * K_STEP + tl.arange(0, K_STEP), height, x_width)
        if TRANSPOSED:
            weights = dequantize_tile(
                data, scales, tables, first_row + step * K_STEP, first_feature, first_row + N, K,
                BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, K_STEP, FEATURES,
            ).trans()  # fmt: skip
        else:
            weights = dequantize_tile(
                data, scales, tables, first_row + first_feature, step * K_STEP, first_row + N, K,
                BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, FEATURES, K_STEP,
            )  # fmt: skip
        if TOKENS == 1:
            sums = tl.fma(weights, inputs.to(tl.float32), sums)
        else:
            sums = tl.dot(weights.to(dtype), inputs.trans(), sums, input_precision=PRECISION)
    result = tl.sum(sums, 1, keep_dims=True) if TOKENS == 1 else sums

    if RANK > 0:
        for first_rank in range(split * RANKS, RANK, splits * RANKS):
            ranks = first_rank + tl.arange(0, RANKS)
            if experts is None or TRANSPOSED:
                factor = load_factor(up, features, ranks, width, RANK, TRANSPOSED)
            else:
                at = features.to(tl.int64)[:, None] * up_feature + ranks[None, :] * up_rank
                factor = tl.load(up + at, (features < width)[:, None] & (ranks < RANK), other=0)
            projected = tl.zeros((TOKENS, RANKS), tl.float32)
            for share in range(xa_splits):
                projected += load_tile(xa + share * M * RANK, tokens, ranks, M, RANK)
            if TOKENS == 1:
                result += tl.sum(factor.to(tl.float32) * projected, 1, keep_dims=True)
            else:
                thin = narrow(projected, headroom, MATH).trans()
                result = widen(result, 1 / headroom, MATH)
                result = tl.dot(factor.to(MATH), thin, result, input_precision=PRECISION)
                result = widen(result, headroom, MATH)
    if bias is not None:
        result += tl.load(bias + features, (features < width) & (split == 0), other=0).to(
            tl.float32
        )[:, None]
    if experts is not None:
        result = tl.where(routed, result, 0.0)
    store_tile(out + split.to(tl.int64) * M * width, tokens, features, M, width, result.trans())
