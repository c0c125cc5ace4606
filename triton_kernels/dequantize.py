"""The kernels that go over a whole weight: W, W + scaling B A, and DoRA's norms of its rows."""

import triton
import triton.language as tl

from safeq.triton_kernels.formats import dequantize_tile
from safeq.triton_kernels.tiles import load_tile, store_tile


@triton.jit
def _dithered(values: tl.tensor, positions: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounded up or down with the odds that keep the mean, as by `dithered` in csrc/fold.cu."""
    lost: tl.constexpr = 13 if tl.float16 == DTYPE else 16
    noise = positions.to(tl.uint32) * 0x9E3779B9 >> (32 - lost)
    bits = (values.to(tl.uint32, bitcast=True) + noise) >> lost << lost
    return tl.where(values == values, bits.to(tl.float32, bitcast=True), values)


@triton.jit
def update_tile(
    A: tl.tensor,
    B: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    RANK: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """Those rows and columns of B A, in float32."""
    update = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for first_rank in range(0, RANK, RANKS):
        ranks = first_rank + tl.arange(0, RANKS)
        b = load_tile(B, rows, ranks, N, RANK).to(MATH)
        a = load_tile(A, ranks, columns, RANK, K).to(MATH)
        update = tl.dot(b, a, update, input_precision=PRECISION)
    return update


@triton.jit
def dequantize_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    out: tl.tensor,
    scaling: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_SHIFT: tl.constexpr,
    NESTED_SHIFT: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr,
    RANK: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
    DITHER: tl.constexpr,
) -> None:
    """out = W + scaling B A, summed in float32 and rounded once."""
    across = tl.cdiv(K, COLUMNS)
    first_row = tl.program_id(0) // across * ROWS
    first_column = tl.program_id(0) % across * COLUMNS
    rows = first_row + tl.arange(0, ROWS)
    columns = first_column + tl.arange(0, COLUMNS)
    tile = dequantize_tile(
        data, scales, tables, first_row, first_column, N, K,
        BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, ROWS, COLUMNS,
    )  # fmt: skip
    if RANK > 0:
        update = update_tile(A, B, rows, columns, N, K, RANK, MATH, PRECISION, RANKS)
        dtype: tl.constexpr = out.dtype.element_ty
        if DITHER:
            tile = tl.fma(update, scaling, tile.to(dtype).to(tl.float32))
            tile = _dithered(tile, rows[:, None] * K + columns[None, :], dtype)
        else:
            tile = tl.fma(update, scaling, tile)
    store_tile(out, rows, columns, N, K, tile)


@triton.jit(do_not_specialize=["splits"])
def norms_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    out: tl.tensor,
    scaling: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_SHIFT: tl.constexpr,
    NESTED_SHIFT: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr,
    RANK: tl.constexpr,
    MATH: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
    DEQUANTIZED: tl.constexpr,
    splits: tl.tensor,
) -> None:
    """out = the norm of each row of W + scaling B A, which is formed a tile at a time.

    With several splits, out[split] = a share of the norm's square.
    """
    first_row, split = tl.program_id(0) * ROWS, tl.program_id(1)
    rows = first_row + tl.arange(0, ROWS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    steps = tl.cdiv(K, COLUMNS)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)
        tile = dequantize_tile(
            data, scales, tables, first_row, step * COLUMNS, N, K,
            BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, ROWS, COLUMNS,
        )  # fmt: skip
        update = update_tile(A, B, rows, columns, N, K, RANK, MATH, PRECISION, RANKS)
        tile = tl.fma(update, scaling, tile.to(DEQUANTIZED).to(tl.float32))
        squares += tl.where(columns[None, :] < K, tile * tile, 0)
    total = tl.sum(squares, 1)
    tl.store(out + split * N + rows, tl.where(splits == 1, tl.sqrt_rn(total), total), rows < N)
