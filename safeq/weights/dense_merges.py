"""Quantizing dense weights without erasing an adapter that was merged into them."""

import torch
from torch import Tensor

from safeq.weights import grids
from safeq.weights.format import Kind
from safeq.weights.grids import Matrices
from safeq.weights.history import checksum
from safeq.weights.quantized import QuantizedWeight
from safeq.weights.rounding import requantize


def would_be_erased(
    matrices: Matrices, kind: Kind, dtype: torch.dtype, blocksize: int = grids.BLOCKSIZE
) -> bool:
    """Whether the values, cast to `dtype`, hold an adapter that their nearest codes would not."""
    return grids.judge(matrices, kind, dtype, blocksize).erased


def keeping_merge(
    nearest: QuantizedWeight, matrices: Matrices, dtype: torch.dtype
) -> QuantizedWeight:
    """What bitsandbytes made of `matrices`, or stochastic rounding if that loses an adapter."""
    verdict = grids.judge(matrices, nearest.format.kind, dtype, nearest.format.blocksize)
    if not verdict.erased:
        return nearest

    def copy_rows(rows: slice, values: Tensor) -> None:
        height = len(matrices[0])
        for index in range(rows.start // height, -(-rows.stop // height)):
            first = index * height
            part = matrices[index][max(rows.start - first, 0) : rows.stop - first]
            part, place = part.to(dtype), values[max(first - rows.start, 0) :][: len(part)]
            if verdict.whole_rows:  # a row that still has a zero needs no noise
                part = torch.where((part == 0).any(1, keepdim=True), place, part)
            place.copy_(part)

    # Devices break ties differently, so the bytes would give each of them other draws.
    seed = checksum(matrices[0][0].detach().to(dtype).float().contiguous().view(torch.uint8))
    return requantize(nearest, copy_rows, seed)
