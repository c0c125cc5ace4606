"""The adapter's forward and gradients: products of a wide tensor with something `rank` thin.

`t` is x or dY, [M, width]. `factor` is the adapter's matrix on that side: A for x, B for dY.
`xa` is [M, rank] in float32. Shares of a sum go to separate splits, never through atomics, so
results repeat. For `experts`, `order`, `offsets`, `size` and `fan_out`, see groups.py. For the
arguments that are tuples, see segments.py.
"""

import triton
import triton.language as tl

from safeq.triton_kernels.groups import find_rows, sorted_rows
from safeq.triton_kernels.segments import find_segment, pick, pick_integer
from safeq.triton_kernels.tiles import (
    add_product,
    drop,
    load_factor,
    load_tile,
    narrow,
    store_tile,
    widen,
)


@triton.jit(do_not_specialize=["size", "fan_out", "M", "splits"])
def project_kernel(
    ts: tl.tuple,
    factors: tl.tuple,
    seeds: tl.tuple,
    thresholds: tl.tuple,
    scalings: tl.tuple,
    xas: tl.tuple,
    experts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    fan_out: tl.tensor,
    M: tl.tensor,
    splits: tl.tensor,
    widths: tl.tuple,
    RANK: tl.constexpr,
    IS_A: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """xa[split] = a share of scaling * drop(t) factor."""
    # Segments that share t read a tile of it at the same time, and so only once from memory.
    row_tile, segment = tl.program_id(0) // len(ts), tl.program_id(0) % len(ts)
    t, factor, width = pick(ts, segment), pick(factors, segment), pick(widths, segment)
    seed, threshold = None, None
    if seeds is not None:
        seed, threshold = pick(seeds, segment), pick_integer(thresholds, segment)
    tokens = row_tile * TOKENS + tl.arange(0, TOKENS)
    sources, height = tokens, M
    if experts is not None:
        expert, tokens, routed = find_rows(experts, order, offsets, size, row_tile, M, TOKENS)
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
    xa = pick(xas, segment) + split.to(tl.int64) * M * RANK
    store_tile(xa, tokens, ranks, M, RANK, sums * pick(scalings, segment))


@triton.jit(do_not_specialize=["size", "fan_out", "M", "splits"])
def outer_kernel(
    ts: tl.tuple,
    xas: tl.tuple,
    headrooms: tl.tuple,
    factors: tl.tuple,
    seeds: tl.tuple,
    thresholds: tl.tuple,
    scalings: tl.tuple,
    gradients: tl.tuple,
    projections: tl.tuple,
    experts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    fan_out: tl.tensor,
    M: tl.tensor,
    splits: tl.tensor,
    widths: tl.tuple,
    RANK: tl.constexpr,
    IS_A: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """gradient[split] = a share of drop(t)^T xa, laid out like the factor.

    Given `projections`, the same read of t also leaves there the splits of `project_kernel`'s.
    With groups, each expert takes the place of a split, and sums over its own rows.
    """
    segment, strip = find_segment(tl.program_id(0), widths, FEATURES)
    t, xa, width = pick(ts, segment), pick(xas, segment), pick(widths, segment)
    headroom = pick(headrooms, segment)
    seed, threshold = None, None
    if seeds is not None:
        seed, threshold = pick(seeds, segment), pick_integer(thresholds, segment)
    features = strip * FEATURES + tl.arange(0, FEATURES)
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    split = tl.program_id(2)
    if projections is not None:
        thin = load_factor(pick(factors, segment), features, ranks, width, RANK, IS_A).to(MATH)
        projected = pick(projections, segment) + strip.to(tl.int64) * M * RANK
        scaling = pick(scalings, segment)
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
        if projections is not None:
            share = tl.dot(tile, thin, input_precision=PRECISION)
            store_tile(projected, tokens, ranks, M, RANK, share * scaling)
    sums = widen(sums, headroom, MATH)
    gradient = pick(gradients, segment) + split.to(tl.int64) * width * RANK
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
