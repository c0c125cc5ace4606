"""Stochastic rounding, into a quantized weight's codes and into bfloat16 and float16.

A weak fine-tune is smaller than a weight's last bit, so the nearest value is nearly always the old
one. Stochastic rounding sends each value to one of its two neighbours instead, and is right on
average. Each draw is a hash of a position and a seed, so the result repeats, every device draws
alike, and torch's random state is untouched.
"""

import math

import torch
from torch import Tensor

from safeq.weights.format import Edit, Format, QuantizedWeight, checksum

HALVES = (torch.bfloat16, torch.float16)
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # of `scramble`

# Values that are in float32 at once. On a CPU they then stay in the cache.
_CHUNK, _CPU_CHUNK = 1 << 22, 1 << 18
# Draws are this coarse so that float32's own error never moves a value that is on the grid.
_DRAW_BITS = 14
DRAWS = 1 << _DRAW_BITS
_PIECE = 1 << 18  # values that `narrow` judges together. It decides bits, so no device changes it
_SIGMAS = 5


@torch.no_grad()
def requantize(weight: QuantizedWeight, edit: Edit, seed: int | None = None) -> QuantizedWeight:
    """A new weight in the same format that equals the edited one on average.

    By default the weight's bytes are the seed.
    """
    seed = fingerprint(weight) if seed is None else seed
    return weight.format.scheme.requantize(weight, edit, seed)


def fingerprint(weight: QuantizedWeight) -> int:
    """A number that changes with the weight's bytes, and with their order. It syncs the host."""
    parts = [
        t.view(torch.uint8) for t in (weight.data, weight.scales, weight.tables) if t is not None
    ]
    return hash(tuple(checksum(part[::step].contiguous()) for part in parts for step in (1, 61)))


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
    nearest, step, odds = _half_neighbours(values, dtype)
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
    _, _, odds = _half_neighbours(values, dtype)
    near, far = torch.stack([(odds < 0.25).sum(), (odds >= 0.25).sum()]).tolist()
    return bool(near - far > _SIGMAS * (near + far) ** 0.5)


def _half_neighbours(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The nearest values, what to add to their bits for the other neighbour, and its odds.

    The odds are NaN for a value on the grid, and zero where the other neighbour is infinite.
    """
    nearest = values.to(dtype)
    wide = nearest.float()
    step = values.abs().sub_(wide.abs()).sign_().to(torch.int16)
    other = (nearest.view(torch.int16) + step).view(dtype)
    return nearest, step, (values - wide).div_(other.float().sub_(wide))


def neighbours(values: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The index of the sorted level below each value, and how far it lies towards the next."""
    below = rank_among(values, levels[1:-1])
    offsets = values - levels.index_select(0, below)
    return below, offsets.mul_(reciprocal(levels.diff()).index_select(0, below)).clamp_(0, 1)


def rank_among(values: Tensor, bounds: Tensor) -> Tensor:
    """How many of the sorted bounds lie below each value, as int32."""
    if not values.is_cpu or len(bounds) > 16:
        return torch.bucketize(values, bounds, out_int32=True)
    # torch's search is not vectorized, and takes ten times as long as these passes.
    count, above = torch.zeros_like(values), torch.empty_like(values)
    for bound in bounds.tolist():
        count += torch.gt(values, bound, out=above)
    return count.int()


def happens(odds: Tensor, first: int, seed: int) -> Tensor:
    """1 or 0 for each of the odds, whose rows are numbered from `first` on."""
    rows, columns = (
        scramble(
            scramble(torch.arange(start, start + count, dtype=torch.int32, device=odds.device))
            ^ key % 2**31
        )
        for start, count, key in zip((first, 0), odds.shape, (seed, seed >> 31), strict=True)
    )
    draws = scramble(rows[:, None] ^ columns) >> 32 - _DRAW_BITS  # signed
    return draws.float().add_(DRAWS / 2 + 0.5).lt_(odds * DRAWS).int()


def scramble(value: Tensor) -> Tensor:
    """Hash int32 values in place. Dropout masks use it too."""
    value.mul_(MULTIPLIERS[0])
    return value.bitwise_xor_((value >> 16).bitwise_and_(0xFFFF)).mul_(MULTIPLIERS[1])


def reciprocal(divisors: Tensor) -> Tensor:
    return torch.where(divisors.abs() < torch.finfo(divisors.dtype).tiny, 0, 1 / divisors)


def is_finite(tensor: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether all values are finite, also once cast to `dtype`. It waits for the device."""
    if not tensor.numel():
        return True
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.itemsize == 1:  # torch cannot find the extremes of 8-bit floats
        return all(is_finite(part.float(), dtype) for part in tensor.reshape(-1).split(_CHUNK))
    # NaN spreads to both extremes. Unlike `isfinite`, they need no temporary of the tensor's size.
    return bool(torch.stack(tensor.aminmax()).to(dtype).isfinite().all())


def require_finite_sum(values: Tensor, dtype: torch.dtype = torch.float32) -> None:
    if is_finite(values, dtype):
        return
    problem = "the sum is not finite"
    if is_finite(values):
        problem = f"the sum overflows {dtype}. Merge to torch.bfloat16"
    raise ValueError(f"NaNs detected in the merged weights: {problem}.")


def chunk_values(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _CHUNK


def row_chunks(rows: int, columns: int, alignment: int, values: int) -> list[slice]:
    """Ranges of rows of about so many values. Each starts at a multiple of `alignment` values."""
    unit = alignment // math.gcd(alignment, columns)
    step = unit * max(1, values // (unit * columns))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
