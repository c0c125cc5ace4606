"""The frozen product in rotated int8, in plain torch: the twin of `triton_kernels/rotated.py`.

Each operand is multiplied by a block Hadamard matrix along the summed dimension. That cancels in
the product, and spreads an outlier over its block. Each row is then rounded to int8 by one scale.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeq.backends.decoding import CPU_CHUNK
from safeq.backends.specs import WeightSpec
from safeq.weights import QuantizedWeight

BLOCK = 64
SMALLEST = 2.0**-119  # that a row's largest value counts as, so that 127 over it is finite
LONGEST_SUM = 2**17  # of products of 127 by 127 that int32 holds
_EXACT_SUM = 2**10  # and that float32 holds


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


def product(
    decode: Callable[[QuantizedWeight, torch.dtype], Tensor],
    spec: WeightSpec, x: Tensor, weight: QuantizedWeight, out: Tensor | None,
) -> Tensor:  # fmt: skip
    """A `BaseProduct`. Only some CPUs have a fast int8 product, so this sums floats, exactly."""
    dense, (inputs, input_scales) = decode(weight, spec.math.decoded), rounded(x)
    out, start = (
        x.new_empty(len(x), spec.out_width, dtype=spec.out_dtype) if out is None else out,
        0,
    )
    for part in (dense.T if spec.transposed else dense).split(max(CPU_CHUNK // spec.x_width, 256)):
        weights, scales = rounded(part)
        pairs = zip(inputs.split(_EXACT_SUM, 1), weights.split(_EXACT_SUM, 1), strict=True)
        sums = torch.stack([a @ b.T for a, b in pairs]).sum(0, dtype=torch.float64).float()
        out[:, start : start + len(part)] = sums.mul_(scales).mul_(input_scales[:, None])
        start += len(part)
    return out
