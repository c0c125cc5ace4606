"""Loading the tiles that several kernels need, and the dropout mask."""

import triton
import triton.language as tl

from safeq.weights.rounding import MULTIPLIERS

MULTIPLIER_1 = tl.constexpr(MULTIPLIERS[0])
MULTIPLIER_2 = tl.constexpr(MULTIPLIERS[1])


@triton.jit
def locate(rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Offsets into a row-major [height, width] matrix, and which of them lie inside it."""
    offsets = rows.to(tl.int64)[:, None] * width + columns[None, :]
    return offsets, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def load_tile(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    offsets, inside = locate(rows, columns, height, width)
    return tl.load(matrix + offsets, inside, other=0)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
) -> None:
    offsets, inside = locate(rows, columns, height, width)
    tl.store(matrix + offsets, values.to(matrix.dtype.element_ty), inside)


@triton.jit
def load_factor(
    matrix: tl.tensor,
    features: tl.tensor,
    ranks: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    IS_A: tl.constexpr,
) -> tl.tensor:
    """[features, ranks] of A, which is stored [rank, width], or of B, stored [width, rank]."""
    if IS_A:
        tile = tl.trans(load_tile(matrix, ranks, features, RANK, width))
    else:
        tile = load_tile(matrix, features, ranks, width, RANK)
    return tile


@triton.jit
def add_product(sums: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """sums + a b. An exact float32 product is one long chain of roundings, so it is cut in four."""
    if PRECISION == "ieee":
        depth: tl.constexpr = a.shape[1]
        chains: tl.constexpr = 4 if depth >= 64 else depth // 16
        left = a.reshape(a.shape[0], chains, depth // chains).trans(1, 0, 2)
        right = b.reshape(chains, depth // chains, b.shape[1])
        sums += tl.sum(tl.dot(left, right, input_precision="ieee"), 0)
    else:
        sums = tl.dot(a, b, sums, input_precision=PRECISION)
    return sums


@triton.jit
def narrow(values: tl.tensor, headroom: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """In MATH, and if that is float16, divided by `Adapter.headroom`."""
    if tl.float16 == MATH:
        values = values * (1 / headroom)
    return values.to(MATH)


@triton.jit
def widen(sums: tl.tensor, headroom: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """Undoes `narrow`'s division, on a product of its result."""
    if tl.float16 == MATH:
        sums = sums * headroom
    return sums


@triton.jit
def _scramble(value: tl.tensor) -> tl.tensor:
    value *= MULTIPLIER_1
    return (value ^ (value >> 16 & 0xFFFF)) * MULTIPLIER_2


@triton.jit
def drop(
    values: tl.tensor, seed: tl.tensor, threshold: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Zero where `safeq.backends.dropout.Mask.factors` is. Without a seed, nothing is dropped."""
    if seed is not None:
        row_keys = _scramble(_scramble(rows) ^ tl.load(seed))
        column_keys = _scramble(_scramble(columns) ^ tl.load(seed + 1))
        kept = _scramble(row_keys[:, None] ^ column_keys[None, :]) >= threshold
        values = tl.where(kept, values, tl.zeros_like(values))
    return values
