"""Quantizing dense weights without erasing an adapter that was merged into them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safeq.weights import grids
from safeq.weights.format import Kind
from safeq.weights.history import checksum
from safeq.weights.quantized import QuantizedWeight
from safeq.weights.rounding import requantize

Matrices = Sequence[Tensor] | Tensor  # a weight's pieces in storage order, all of one shape


def would_be_erased(
    matrices: Matrices, kind: Kind, dtype: torch.dtype, blocksize: int = grids.BLOCKSIZE
) -> bool:
    """Whether the values, cast to `dtype`, hold an adapter that their nearest codes would not."""
    if matrices[0].is_meta:
        return False
    blocks = grids.sample_blocks(matrices, kind, blocksize).detach().to(dtype)
    return grids.judge(blocks.cpu().float(), kind).erased  # there, many small steps need no sync


def keeping_merge(
    nearest: QuantizedWeight, matrices: Matrices, dtype: torch.dtype
) -> QuantizedWeight:
    """What bitsandbytes made of `matrices`, or their unbiased rounding if that loses an adapter."""
    if not would_be_erased(matrices, nearest.format.kind, dtype, nearest.format.blocksize):
        return nearest

    def copy_rows(rows: slice, values: Tensor) -> None:
        height = len(matrices[0])
        for index in range(rows.start // height, -(-rows.stop // height)):
            first = index * height
            part = matrices[index][max(rows.start - first, 0) : rows.stop - first]
            values[max(first - rows.start, 0) :][: len(part)] = part.to(dtype)

    # Devices break ties differently, so the bytes would give each of them other draws.
    seed = checksum(matrices[0][0].detach().to(dtype).float().contiguous().view(torch.uint8))
    return requantize(nearest, copy_rows, seed)
