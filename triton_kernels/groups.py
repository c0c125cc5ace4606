"""Row groups: finding a tile's expert and rows, and moving and adding up rows.

`experts`, `order`, `offsets` and `size` are those of `Groups` in safeq/backends/launch.py. All are
None for an ordinary weight. Row i of a result comes from row i // `fan_out` of the input. There are
M rows, and a tile's unused places hold M, which every load and store then masks.
"""

import triton
import triton.language as tl

from safeq.triton_kernels.tiles import load_tile, store_tile


@triton.jit
def sorted_rows(
    order: tl.tensor, start: tl.tensor, stop: tl.tensor, M: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    places = start + tl.arange(0, TOKENS)
    return tl.load(order + places, places < stop, other=M)


@triton.jit
def find_rows(
    experts: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    size: tl.tensor,
    tile: tl.tensor,
    M: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, its rows, and whether they really go to that expert rather than to none.

    Expert e's tiles start at offsets[e] // TOKENS + e, which leaves room for its ragged last one.
    So M // TOKENS + size + 1 tiles always do, and the host need not know the routing. A tile that
    is left over has no rows.
    """
    if order is None:
        expert = tl.load(experts + tile)
        rows = tl.where(tl.arange(0, TOKENS) == 0, tile, M)
    else:
        expert = tile * 0 - 1
        for first in range(0, size + 1, 128):
            each = first + tl.arange(0, 128)
            starts = tl.load(offsets + each, each <= size, other=0) // TOKENS + each
            expert += tl.sum(((starts <= tile) & (each <= size)).to(tl.int32))
        start = tl.load(offsets + expert)
        stop = tl.load(offsets + expert + 1, expert < size, other=M)
        done = (tile - start // TOKENS - expert) * TOKENS
        rows = sorted_rows(order, start + done, stop, M, TOKENS)
    routed = (expert >= 0) & (expert < size)
    return tl.where(routed, expert, 0), rows, routed


@triton.jit(do_not_specialize=["first", "stop", "fan_out", "M"])
def move_kernel(
    out: tl.tensor,
    t: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    fan_out: tl.tensor,
    M: tl.tensor,
    width: tl.tensor,
    SCATTER: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Gathers the rows of the experts from `first` up to `stop`, or adds them back in place."""
    start, end = tl.load(offsets + first), tl.load(offsets + stop)
    top = tl.program_id(0) * TOKENS
    if start + top >= end:
        return
    rows = sorted_rows(order, start + top, end, M, TOKENS)
    places = top + tl.arange(0, TOKENS)
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    if SCATTER:
        sums = load_tile(t, places, features, end - start, width).to(tl.float32)
        sums += load_tile(out, rows, features, M, width).to(tl.float32)
        store_tile(out, rows, features, M, width, sums)
    else:
        values = load_tile(t, rows // fan_out, features, M // fan_out, width)
        store_tile(out, places, features, end - start, width, values)


@triton.jit(do_not_specialize=["choices"])
def combine_kernel(
    y: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    choices: tl.tensor,
    width: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """out[token] = the sum of its rows of y times their weights, in the order of its choices."""
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    sums = tl.zeros((FEATURES,), tl.float32)
    for choice in range(choices):
        row = token * choices + choice
        values = tl.load(y + row * width + features, features < width, other=0)
        sums += values.to(tl.float32) * tl.load(weights + row).to(tl.float32)
    tl.store(out + token * width + features, sums.to(out.dtype.element_ty), features < width)


@triton.jit
def _places(first: tl.tensor, second: tl.tensor, third: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return first * strides[0] + second * strides[1] + third * strides[2]


@triton.jit
def transpose_kernel(
    out: tl.tensor,
    t: tl.tensor,
    shape: tl.tuple,
    out_strides: tl.tuple,
    t_strides: tl.tuple,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
) -> None:
    """Copies a stack of matrices into another order, a box at a time.

    Triton passes the box through shared memory, so both sides move whole sectors.
    """
    across, down = (shape[2] + THIRD - 1) // THIRD, (shape[1] + SECOND - 1) // SECOND
    box = tl.program_id(0).to(tl.int64)
    first = (box // across // down * FIRST + tl.arange(0, FIRST))[:, None, None]
    second = (box // across % down * SECOND + tl.arange(0, SECOND))[None, :, None]
    third = (box % across * THIRD + tl.arange(0, THIRD))[None, None, :]
    inside = (first < shape[0]) & (second < shape[1]) & (third < shape[2])
    values = tl.load(t + _places(first, second, third, t_strides), inside)
    tl.store(out + _places(first, second, third, out_strides), values, inside)
