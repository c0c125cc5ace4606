"""Rounding the operands of a matmul to rotated int8. `triton_kernels/rotated.py` does the same.

Each operand is multiplied by a block Hadamard matrix along the summed dimension. That cancels in
the matmul, and spreads an outlier over its block. Each row is then rounded to int8 by one scale.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 64
SMALLEST = 2.0**-119  # that a row's largest value counts as, so that 127 over it is finite
LONGEST_SUM = 2**17  # of products of 127 by 127 that int32 holds


def hadamard(like: Tensor) -> Tensor:
    """Sylvester's, scaled to be its own inverse."""
    matrix, pair = like.new_full((1, 1), BLOCK**-0.5), like.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < BLOCK:
        matrix = torch.kron(pair, matrix)
    return matrix


def rounded(rows: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The integers, in whole blocks and kept in `dtype`, and each row's scale."""
    values = rows.to(dtype, memory_format=torch.contiguous_format)
    if short := -values.shape[1] % BLOCK:
        values = pad(values, (0, short))
    values = (values.view(-1, BLOCK) @ hadamard(values)).view(values.shape)
    largest = values.abs().amax(1).clamp_(min=SMALLEST)
    return values.mul_(torch.div(127, largest[:, None])).round_(), largest / 127
