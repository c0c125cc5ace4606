"""DoRA's norms in one launch, straight from the packed bytes."""

import triton
import triton.language as tl

from safeq.triton_kernels.decode import decode_tile
from safeq.triton_kernels.dequantize import update_tile


@triton.jit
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
    DECODED: tl.constexpr,
) -> None:
    """out = the norm of each row of W + scaling B A, which is formed a tile at a time."""
    first_row = tl.program_id(0) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_column in range(0, K, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        tile = decode_tile(
            data, scales, tables, first_row, first_column, N, K,
            BLOCK_SHIFT, NESTED_SHIFT, LAYOUT, RUN, ROWS, COLUMNS,
        )  # fmt: skip
        update = update_tile(A, B, rows, columns, N, K, RANK, MATH, PRECISION, RANKS)
        tile = tl.fma(update, scaling, tile.to(DECODED).to(tl.float32))
        squares += tl.where(columns[None, :] < K, tile * tile, 0)
    tl.store(out + rows, tl.sqrt_rn(tl.sum(squares, 1)), rows < N)
