"""The adapter's forward and gradients: products of a wide tensor with something `rank` thin.

`t` is x or dY, [M, width]. `factor` is the adapter's matrix on that side: A for x, B for dY.
`xa` is [M, rank] in float32. Shares of a sum go to separate splits, never through atomics, so
results repeat. For `experts`, `order`, `offsets`, `size` and `fan_out`, see groups.py.
"""

import triton
import triton.language as tl

from safeq.triton_kernels.groups import find_rows, sorted_rows
from safeq.triton_kernels.tiles import (
    add_product,
    drop,
    load_factor,
    load_tile,
    narrow,
    store_tile,
    widen,
)


@triton.jit(do_not_specialize=["size", "fan_out", "M", "threshold", "splits"])
def project_kernel(
    t: tl.tensor,
    factor: tl.tensor,
    seed: tl.tensor,
    xa: tl.tensor,
    experts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    fan_out: tl.tensor,
    M: tl.tensor,
    threshold: tl.tensor,
    scaling: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_A: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """xa[split] = a share of scaling * drop(t) factor."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    sources, height = tokens, M
    if experts is not None:
        expert, tokens, routed = find_rows(
            experts, order, offsets, size, tl.program_id(0), M, TOKENS
        )
        if tl.min(tokens) == M:
            return
        sources, height = tokens // fan_out, M // fan_out
        factor += expert.to(tl.int64) * width * RANK
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    split = tl.program_id(2)
    sums = tl.zeros((TOKENS, RANKS), tl.float32)
    steps = tl.cdiv(width, FEATURES)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        features = step * FEATURES + tl.arange(0, FEATURES)
        tile = load_tile(t, sources, features, height, width).to(MATH)
        tile = drop(tile, seed, threshold, tokens, features)
        thin = load_factor(factor, features, ranks, width, RANK, IS_A).to(MATH)
        sums = add_product(sums, tile, thin, PRECISION)
    if experts is not None:
        sums = tl.where(routed, sums, 0.0)
    store_tile(xa + split.to(tl.int64) * M * RANK, tokens, ranks, M, RANK, sums * scaling)


@triton.jit(do_not_specialize=["size", "fan_out", "M", "threshold", "splits"])
def outer_kernel(
    t: tl.tensor,
    xa: tl.tensor,
    factor: tl.tensor,
    seed: tl.tensor,
    gradient: tl.tensor,
    projected: tl.tensor,
    experts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    fan_out: tl.tensor,
    M: tl.tensor,
    threshold: tl.tensor,
    scaling: tl.tensor,
    headroom: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_A: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """gradient[split] = a share of drop(t)^T xa, laid out like the factor.

    Given `projected`, the same read of t also leaves there the splits of `project_kernel`'s result.
    With groups, each expert takes the place of a split, and sums over its own rows.
    """
    strip = tl.program_id(0)
    features = strip * FEATURES + tl.arange(0, FEATURES)
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    split = tl.program_id(2)
    if projected is not None:
        thin = load_factor(factor, features, ranks, width, RANK, IS_A).to(MATH)
        projected += strip.to(tl.int64) * M * RANK
    sums = tl.zeros((FEATURES, RANKS), tl.float32)
    if experts is None:
        steps = tl.cdiv(M, TOKENS)
        first_step, last_step = steps * split // splits, steps * (split + 1) // splits
    else:
        start, stop = tl.load(offsets + split), tl.load(offsets + split + 1)
        first_step, last_step = 0, tl.cdiv(stop - start, TOKENS)
    for step in range(first_step, last_step):
        if experts is None:
            tokens = step * TOKENS + tl.arange(0, TOKENS)
            tile = load_tile(t, tokens, features, M, width)
        else:
            tokens = sorted_rows(order, start + step * TOKENS, stop, M, TOKENS)
            tile = load_tile(t, tokens // fan_out, features, M // fan_out, width)
        tile = drop(tile.to(MATH), seed, threshold, tokens, features)
        other = narrow(load_tile(xa, tokens, ranks, M, RANK), headroom, MATH)
        sums = add_product(sums, tile.trans(), other, PRECISION)
        if projected is not None:
            share = tl.dot(tile, thin, input_precision=PRECISION)
            store_tile(projected, tokens, ranks, M, RANK, share * scaling)
    sums = widen(sums, headroom, MATH)
    gradient += split.to(tl.int64) * width * RANK
    if IS_A:
        store_tile(gradient, ranks, features, RANK, width, sums.trans())
    else:
        store_tile(gradient, features, ranks, width, RANK, sums)


@triton.jit(do_not_specialize=["size", "M", "threshold"])
def expand_kernel(
    out: tl.tensor,
    xa: tl.tensor,
    factor: tl.tensor,
    seed: tl.tensor,
    experts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    M: tl.tensor,
    threshold: tl.tensor,
    headroom: tl.tensor,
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
    """out = drop(xa factor^T), plus what it held if ACCUMULATE."""
    across = tl.cdiv(width, FEATURES)
    tokens = tl.program_id(0) // across * TOKENS + tl.arange(0, TOKENS)
    if experts is not None:
        tile = tl.program_id(0) // across
        expert, tokens, routed = find_rows(experts, order, offsets, size, tile, M, TOKENS)
        if tl.min(tokens) == M:
            return
        factor += expert.to(tl.int64) * width * RANK
    features = tl.program_id(0) % across * FEATURES + tl.arange(0, FEATURES)
    sums = tl.zeros((TOKENS, FEATURES), tl.float32)
    for first_rank in range(0, RANK, RANKS):
        ranks = first_rank + tl.arange(0, RANKS)
        thin = load_factor(factor, features, ranks, width, RANK, IS_A).to(MATH)
        other = narrow(load_tile(xa, tokens, ranks, M, RANK), headroom, MATH)
        sums = tl.dot(other, thin.trans(), sums, input_precision=PRECISION)
    sums = drop(widen(sums, headroom, MATH), seed, threshold, tokens, features)
    if experts is not None:
        sums = tl.where(routed, sums, 0.0)
    if ACCUMULATE:
        sums += load_tile(out, tokens, features, M, width).to(tl.float32)
    store_tile(out, tokens, features, M, width, sums)


@triton.jit(do_not_specialize=["count", "splits"])
def sum_splits_kernel(
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """out = the sum of shares [splits, count] over its splits."""
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    sums = tl.zeros((SPLITS, SIZE), tl.float32)
    for first in range(0, splits, SPLITS):
        sums += load_tile(shares, first + tl.arange(0, SPLITS), at, splits, count)
    tl.store(out + at, tl.sum(sums, 0).to(out.dtype.element_ty), at < count)
