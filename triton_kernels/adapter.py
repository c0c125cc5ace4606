"""The adapter's forward and gradients: products of a wide tensor with something `rank` thin.

`t` is x or dY, [M, width]. `factor` is the adapter's matrix on that side: A for x, B for dY.
`low` is [M, rank] in float32. Shares of a sum go to separate parts, never through atomics, so
results repeat.
"""

import triton
import triton.language as tl

from safeq.triton_kernels.tiles import add_product, drop, load_factor, load_tile, store_tile


@triton.jit(do_not_specialize=["M", "threshold", "parts"])
def project_kernel(
    t: tl.tensor,
    factor: tl.tensor,
    seed: tl.tensor,
    low: tl.tensor,
    M: tl.tensor,
    threshold: tl.tensor,
    scaling: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_A: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """low[part] = a share of scaling * drop(t) factor."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    part = tl.program_id(2)
    sums = tl.zeros((TOKENS, RANKS), tl.float32)
    steps = tl.cdiv(width, FEATURES)
    for step in range(steps * part // parts, steps * (part + 1) // parts):
        features = step * FEATURES + tl.arange(0, FEATURES)
        tile = drop(
            load_tile(t, tokens, features, M, width).to(MATH), seed, threshold, tokens, features
        )
        thin = load_factor(factor, features, ranks, width, RANK, IS_A).to(MATH)
        sums = add_product(sums, tile, thin, PRECISION)
    store_tile(low + part.to(tl.int64) * M * RANK, tokens, ranks, M, RANK, sums * scaling)


@triton.jit(do_not_specialize=["M", "threshold", "parts"])
def outer_kernel(
    t: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    seed: tl.tensor,
    gradient: tl.tensor,
    projected: tl.tensor,
    M: tl.tensor,
    threshold: tl.tensor,
    scaling: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_A: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """gradient[part] = a share of drop(t)^T low, laid out like the factor.

    Given `projected`, the same read of t also leaves there the parts of `project_kernel`'s result.
    """
    strip = tl.program_id(0)
    features = strip * FEATURES + tl.arange(0, FEATURES)
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    part = tl.program_id(2)
    if projected is not None:
        thin = load_factor(factor, features, ranks, width, RANK, IS_A).to(MATH)
        projected += strip.to(tl.int64) * M * RANK
    sums = tl.zeros((FEATURES, RANKS), tl.float32)
    steps = tl.cdiv(M, TOKENS)
    for step in range(steps * part // parts, steps * (part + 1) // parts):
        tokens = step * TOKENS + tl.arange(0, TOKENS)
        tile = drop(
            load_tile(t, tokens, features, M, width).to(MATH), seed, threshold, tokens, features
        )
        other = load_tile(low, tokens, ranks, M, RANK).to(MATH)
        sums = add_product(sums, tile.trans(), other, PRECISION)
        if projected is not None:
            share = tl.dot(tile, thin, input_precision=PRECISION)
            store_tile(projected, tokens, ranks, M, RANK, share * scaling)
    gradient += part.to(tl.int64) * width * RANK
    if IS_A:
        store_tile(gradient, ranks, features, RANK, width, sums.trans())
    else:
        store_tile(gradient, features, ranks, width, RANK, sums)


@triton.jit(do_not_specialize=["M", "threshold"])
def expand_kernel(
    out: tl.tensor,
    low: tl.tensor,
    factor: tl.tensor,
    seed: tl.tensor,
    M: tl.tensor,
    threshold: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_A: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    RANKS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """out = drop(low factor^T), plus what it held if ACCUMULATE."""
    across = tl.cdiv(width, FEATURES)
    tokens = tl.program_id(0) // across * TOKENS + tl.arange(0, TOKENS)
    features = tl.program_id(0) % across * FEATURES + tl.arange(0, FEATURES)
    sums = tl.zeros((TOKENS, FEATURES), tl.float32)
    for first_rank in range(0, RANK, RANKS):
        ranks = first_rank + tl.arange(0, RANKS)
        thin = load_factor(factor, features, ranks, width, RANK, IS_A).to(MATH)
        other = load_tile(low, tokens, ranks, M, RANK).to(MATH)
        sums = tl.dot(other, thin.trans(), sums, input_precision=PRECISION)
    sums = drop(sums, seed, threshold, tokens, features)
    if ACCUMULATE:
        sums += load_tile(out, tokens, features, M, width).to(tl.float32)
    store_tile(out, tokens, features, M, width, sums)


@triton.jit(do_not_specialize=["count", "parts"])
def sum_parts_kernel(
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """out = the sum of shares [parts, count] over its parts."""
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    sums = tl.zeros((PARTS, SIZE), tl.float32)
    for first in range(0, parts, PARTS):
        sums += load_tile(shares, first + tl.arange(0, PARTS), at, parts, count)
    tl.store(out + at, tl.sum(sums, 0).to(out.dtype.element_ty), at < count)
