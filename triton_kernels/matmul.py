"""The fused matmul for few and middling rows: dequantize, multiply, add the adapter and bias."""

import triton
import triton.language as tl

from safeq.triton_kernels.formats import dequantize_tile
from safeq.triton_kernels.groups import find_rows
from safeq.triton_kernels.segments import find_segment, is_among, pick
from safeq.triton_kernels.tiles import load_factor, load_tile, narrow, store_tile, widen


@triton.jit
def _gated(
    gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Rounded wherever the separate operations would be."""
    gate = gate.to(DTYPE).to(tl.float32)
    logits = gate
    if ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        logits = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    small = tl.exp(-tl.abs(logits))
    activated = gate * tl.where(logits < 0, small, 1.0) / (1 + small)
    return activated.to(DTYPE).to(tl.float32) * up.to(DTYPE).to(tl.float32)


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
    all_data: tl.tuple,
    all_scales: tl.tuple,
    all_tables: tl.tuple,
    xs: tl.tuple,
    biases: tl.tuple,
    xas: tl.tuple,
    ups: tl.tuple,
    headrooms: tl.tuple,
    outs: tl.tuple,
    experts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    fan_out: tl.tensor,
    up_expert: tl.tensor,
    up_feature: tl.tensor,
    up_rank: tl.tensor,
    M: tl.tensor,
    xa_splits: tl.tensor,
    splits: tl.tensor,
    Ns: tl.tuple,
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
    ACTIVATION: tl.constexpr,
    ADAPTED: tl.constexpr,
    BIASED: tl.constexpr,
) -> None:
    """out[split] = a share of x W^T + xa up^T + bias, or if TRANSPOSED of x W + xa up.

    Each segment (see segments.py) has programs and an `out` of its own. But if TRANSPOSED, a
    program sums all segments, and with an ACTIVATION it gates the second by the first.
    With groups (see groups.py), N is one expert's, and `up` has the strides that follow them.
    """
    dtype: tl.constexpr = xs[0].dtype.element_ty
    joined: tl.constexpr = TRANSPOSED or ACTIVATION is not None
    first_segment, strip = tl.zeros((), tl.int32), tl.program_id(1)
    if not joined:
        first_segment, strip = find_segment(strip, Ns, FEATURES)
    out, width = pick(outs, first_segment), K if TRANSPOSED else pick(Ns, first_segment)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    first_feature = strip * FEATURES
    features = first_feature + tl.arange(0, FEATURES)
    split = tl.program_id(2)
    sources, height = tokens, M
    if experts is not None:
        expert, tokens, routed = find_rows(
            experts, order, offsets, size, tl.program_id(0), M, TOKENS
        )
        if tl.min(tokens) == M:
            return
        sources, height = tokens // fan_out, M // fan_out

    for part in tl.static_range(len(Ns) if joined else 1):
        segment = first_segment + part
        data, scales, tables = pick(all_data, segment), pick(all_scales, segment), None
        if all_tables is not None:
            tables = pick(all_tables, segment)
        x, N = pick(xs, segment), pick(Ns, segment)
        x_width, first_row = N if TRANSPOSED else K, 0
        if experts is not None:
            first_row = expert * N

        # The weights are the left operand, which the tensor cores can take from registers.
        # One token gains nothing from them, and keeps a sum for each input until the end.
        sums = tl.zeros((FEATURES, K_STEP if TOKENS == 1 else TOKENS), tl.float32)
        steps = tl.cdiv(x_width, K_STEP)
        for step in range(steps * split // splits, steps * (split + 1) // splits):
            inputs = load_tile(x, sources, step * K_STEP + tl.arange(0, K_STEP), height, x_width)
            if TRANSPOSED:
                weights = dequantize_tile(
                    data, scales, tables, first_row + step * K_STEP, first_feature, first_row + N,
                    K, BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, K_STEP, FEATURES,
                ).trans()  # fmt: skip
            else:
                weights = dequantize_tile(
                    data, scales, tables, first_row + first_feature, step * K_STEP, first_row + N,
                    K, BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, FEATURES, K_STEP,
                )  # fmt: skip
            if TOKENS == 1:
                sums = tl.fma(weights, inputs.to(tl.float32), sums)
            else:
                sums = tl.dot(weights.to(dtype), inputs.trans(), sums, input_precision=PRECISION)
        product = tl.sum(sums, 1, keep_dims=True) if TOKENS == 1 else sums

        if RANK > 0:
            xa, up, headroom = pick(xas, segment), pick(ups, segment), pick(headrooms, segment)
            if experts is not None:
                up += expert.to(tl.int64) * up_expert
            last_rank = tl.where(is_among(segment, ADAPTED), RANK, 0)
            for first_rank in range(split * RANKS, last_rank, splits * RANKS):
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
                    product += tl.sum(factor.to(tl.float32) * projected, 1, keep_dims=True)
                else:
                    thin = narrow(projected, headroom, MATH).trans()
                    product = widen(product, 1 / headroom, MATH)
                    product = tl.dot(factor.to(MATH), thin, product, input_precision=PRECISION)
                    product = widen(product, headroom, MATH)
        if biases is not None:
            bias = pick(biases, segment)
            if experts is not None:
                bias += expert * width
            biased = (features < width) & (split == 0) & is_among(segment, BIASED)
            product += tl.load(bias + features, biased, other=0).to(tl.float32)[:, None]

        if part == 0:
            result = product
        elif TRANSPOSED:
            result += product
        else:
            result = _gated(result, product, ACTIVATION, out.dtype.element_ty)
    if experts is not None:
        result = tl.where(routed, result, 0.0)
    store_tile(out + split.to(tl.int64) * M * width, tokens, features, M, width, result.trans())
