"""Segments: up to three problems in one launch, and adding up the splits of their sums.

What differs between segments is an argument that is a tuple, with one entry for each. With one
segment, all choosing is compiled away. Triton 3.6 takes no None in a tuple, so a segment that lacks
an operand repeats another's, and a constant has a bit for each segment whose entry is its own.
"""

import triton
import triton.language as tl

from safeq.triton_kernels.tiles import load_tile


@triton.jit
def pick(values: tl.tuple, segment: tl.tensor) -> tl.tensor:
    value = values[0]
    for other in tl.static_range(1, len(values)):
        value = tl.where(segment == other, values[other], value)
    return value


@triton.jit
def pick_integer(values: tl.tuple, segment: tl.tensor) -> tl.tensor:
    """Undoes `unspecialized`, in safeq/backends/triton/compiled.py."""
    return (pick(values, segment) >> 1).to(tl.int32)


@triton.jit
def is_among(segment: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (1 << segment) & BITS != 0


@triton.jit
def find_segment(tile: tl.tensor, widths: tl.tuple, FEATURES: tl.constexpr) -> tl.tuple:
    """A tile's segment and its number there, where the segments' tiles follow one another."""
    segment = tl.zeros((), tl.int32)
    for earlier in tl.static_range(len(widths) - 1):
        across = (widths[earlier] + FEATURES - 1) // FEATURES
        beyond = (segment == earlier) & (tile >= across)
        tile -= tl.where(beyond, across, 0)
        segment += beyond.to(tl.int32)
    return segment, tile


@triton.jit
def sum_splits_kernel(
    all_shares: tl.tuple,
    outs: tl.tuple,
    counts: tl.tuple,
    all_splits: tl.tuple,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
    ROOT: tl.constexpr,
) -> None:
    """out = the sum of shares [splits, count] over its splits, or if ROOT its square root."""
    segment = tl.program_id(1)
    shares, out = pick(all_shares, segment), pick(outs, segment)
    count, splits = pick_integer(counts, segment), pick_integer(all_splits, segment)
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    sums = tl.zeros((SPLITS, SIZE), tl.float32)
    for first in range(0, splits, SPLITS):
        sums += load_tile(shares, first + tl.arange(0, SPLITS), at, splits, count)
    total = tl.sum(sums, 0)
    if ROOT:
        total = tl.sqrt_rn(total)
    tl.store(out + at, total.to(out.dtype.element_ty), at < count)
