"""Stochastic rounding from float32 into bfloat16 and float16.

A weak fine-tune is smaller than the last bit of a 16-bit weight, so the nearest value is the old
one. The draws are those of `rounding.py`: a hash of the position, the same on every device.
"""

import torch
from torch import Tensor

from safeq.weights.format import Format
from safeq.weights.rounding import happens, row_chunks

HALVES = (torch.bfloat16, torch.float16)
_PIECE = 1 << 18  # values that `narrow` judges together. It decides bits, so no device changes it
_SIGMAS = 5


def is_spread_evenly(form: Format) -> bool:
    """Whether dequantized values fall evenly between 16-bit ones, so that the nearest has no bias.

    Double-quantized NF4's do. But other scales are 16-bit values themselves, and FP4 multiplies
    them by simple fractions.
    """
    return form.kind == "nf4" and form.nested_blocksize > 0


def round_stochastically(values: Tensor, dtype: torch.dtype, first: int, seed: int) -> Tensor:
    """Each value of a float32 matrix as one of the two 16-bit values around it, without bias.

    The rows are numbered from `first` on. A value that `dtype` can hold stays as it is.
    """
    nearest, step, odds = _neighbours(values, dtype)
    return step.mul_(happens(odds, first, seed)).add_(nearest.view(torch.int16)).view(dtype)


def narrow(values: Tensor, dtype: torch.dtype, first: int = 0) -> Tensor:
    """`values.to(dtype)`, except that it keeps a small change to what was a 16-bit tensor.

    This is for tensors whose base is not at hand. Their values show such a change by crowding
    around the 16-bit ones, and are then rounded stochastically. Any others get the nearest.
    To narrow a tensor in parts, pass each of its `pieces` with the number of its `first` row.
    """
    if values.dtype != torch.float32 or dtype not in HALVES or values.is_meta or not values.numel():
        return values.to(dtype)
    matrix = values.detach().reshape(len(values) if values.dim() > 1 else 1, -1)
    result = matrix.to(dtype)
    for rows in pieces(matrix):
        if _is_beside_grid(matrix[rows], dtype):
            result[rows] = round_stochastically(matrix[rows], dtype, first + rows.start, 0)
    return result.view(values.shape)


def pieces(values: Tensor) -> list[slice]:
    """The ranges along the first dimension that `narrow` judges apart."""
    return row_chunks(len(values), values[0].numel(), 1, _PIECE)


def _is_beside_grid(values: Tensor, dtype: torch.dtype) -> bool:
    if any(torch.equal(values.to(half).float(), values) for half in HALVES):
        return False  # only widened
    # Of values that owe nothing to the grid, half lie within a quarter of a step from it. Those
    # right on it, such as zeros, tell nothing and count as neither.
    _, _, odds = _neighbours(values, dtype)
    near, far = torch.stack([(odds < 0.25).sum(), (odds >= 0.25).sum()]).tolist()
    return bool(near - far > _SIGMAS * (near + far) ** 0.5)


def _neighbours(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The nearest values, what to add to their bits for the other neighbour, and its odds.

    The odds are NaN for a value on the grid, and zero where the other neighbour is infinite.
    """
    nearest = values.to(dtype)
    wide = nearest.float()
    step = values.abs().sub_(wide.abs()).sign_().to(torch.int16)
    other = (nearest.view(torch.int16) + step).view(dtype)
    return nearest, step, (values - wide).div_(other.float().sub_(wide))
