"""Putting a small change into a quantized weight without losing it.

The weight already sits on its grid, so the nearest code is nearly always the old one. Stochastic
rounding sends each value to one of its two neighbours instead, so that it is right on average.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from safeq.dropout import scramble
from safeq.weights.format import SCALE_CODEBOOK_AT
from safeq.weights.history import checksum
from safeq.weights.layouts import untile
from safeq.weights.nested import nested_scales, second_level
from safeq.weights.quantized import QuantizedWeight

Edit = Callable[[slice, Tensor], object]  # changes some rows' float32 values in place

# Values that are in float32 at once. On a CPU they then stay in the cache.
_CHUNK, _CPU_CHUNK = 1 << 22, 1 << 18
# Draws are this coarse so that float32's own error never moves a value that is on the grid.
_DRAW_BITS = 14
_DRAWS = 1 << _DRAW_BITS


def fingerprint(weight: QuantizedWeight) -> int:
    """A number that changes with the weight's bytes, and with their order. It syncs the host."""
    parts = [
        t.view(torch.uint8) for t in (weight.data, weight.scales, weight.tables) if t is not None
    ]
    return hash(tuple(checksum(part[::step].contiguous()) for part in parts for step in (1, 61)))


@torch.no_grad()
def requantize(weight: QuantizedWeight, edit: Edit, seed: int | None = None) -> QuantizedWeight:
    """A new weight in the same format that equals the edited one on average.

    Each draw is a hash of its position and of `seed`, by default the weight's bytes. So the result
    repeats, every device draws alike, and torch's random state is untouched.
    """
    convert = _int8 if weight.format.kind == "int8" else _four_bit
    return convert(weight, edit, fingerprint(weight) if seed is None else seed)


def _int8(weight: QuantizedWeight, edit: Edit, seed: int) -> QuantizedWeight:
    form = weight.format
    old = untile(weight.data, form.layout, *weight.shape)
    data, scales = torch.empty_like(old), torch.empty_like(weight.scales)
    for rows in row_chunks(form.out_features, form.in_features, 1, chunk_values(data.device)):
        values = old[rows] * (weight.scales[rows, None] / 127)
        _apply(edit, rows, values)
        scales[rows] = values.abs().amax(1)  # as in bitsandbytes, every row reaches ±127
        steps = values.mul_(_inverse(scales[rows, None] / 127))
        below = steps.floor()
        data[rows] = (below + happens(steps - below, rows.start, seed)).clamp(-127, 127)
    return replace(weight, format=form._replace(layout="row"), data=data.view(-1), scales=scales)


def _four_bit(weight: QuantizedWeight, edit: Edit, seed: int) -> QuantizedWeight:
    form = weight.format
    assert weight.tables is not None
    data, scales, tables = (
        torch.empty_like(weight.data),
        weight.scales.clone(),
        weight.tables.clone(),
    )
    code = tables[:SCALE_CODEBOOK_AT]
    levels, codes = code.sort(stable=True)  # FP4's codebook is not in order
    by_byte = torch.cartesian_prod(code, code)  # the even element is in the high nibble
    reach = float(torch.minimum(-levels[0], levels[-1]))  # 1, but for a codebook of the user's
    if reach <= 0:
        raise ValueError("Cannot round into a 4-bit codebook whose values all have one sign.")
    size, group = form.blocksize, form.nested_blocksize
    for rows in row_chunks(
        form.out_features, form.in_features, size * (group or 1), chunk_values(data.device)
    ):
        start, stop = rows.start * form.in_features, rows.stop * form.in_features
        pairs, blocks = slice(start // 2, -(-stop // 2)), slice(start // size, -(-stop // size))
        old = scales[blocks]
        if group:
            old = nested_scales(old, tables, group, blocks.start)
        packed = weight.data[pairs]
        values = by_byte.index_select(0, packed.int()).view(-1)[: stop - start]
        values = _rows_of(values, size).mul_(old[:, None])
        _apply(edit, rows, values.view(-1)[: stop - start].view(-1, form.in_features))

        # A block keeps its scale while that covers it: another scale moves all of its values.
        needed = torch.maximum(values.abs().amax(1) / reach, old.abs())
        if group:
            scales[blocks], low, odds = _draw_scales(needed, tables, group, blocks.start, ~seed)
            new = nested_scales(scales[blocks], tables, group, blocks.start)
            # What exceeds the lower scale is cut off, or else magnified to make up for the cuts.
            limit = low[:, None] * reach
            within = values.clamp(-limit, limit)
            values = within.addcmul_(values.sub_(within), _inverse(odds)[:, None])
        else:
            new = scales[blocks] = needed
        below, odds = neighbours(values.mul_(_inverse(new)[:, None]).view(-1), levels)
        below += happens(odds.view(-1, size), blocks.start, seed).view(-1)
        nibbles = codes.to(torch.uint8).index_select(0, below)
        data[pairs] = (nibbles[0::2] << 4 | nibbles[1::2])[: len(packed)]
    return replace(weight, data=data, scales=scales, tables=tables)


def _draw_scales(
    needed: Tensor, tables: Tensor, group: int, first: int, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose between the two storable scales around each needed one, widening `tables` in place.

    Always taking the higher would add several times the noise of the change itself. Returns the
    indices, the lower scales, and the odds of the higher where it was taken, elsewhere 0.
    """
    codebook, offset, outer = second_level(tables)
    levels, indices = codebook.sort(stable=True)
    centred = needed - offset
    widest = _rows_of(centred, group).amax(1) / levels[-1]
    outer = outer[first // group :][: len(widest)]
    outer.copy_(torch.where(widest > outer * (1 + 1 / _DRAWS), widest, outer))
    below, odds = neighbours(
        centred * _inverse(outer).repeat_interleave(group)[: len(needed)], levels
    )
    low = nested_scales(indices[below], tables, group, first)
    odds = torch.where(low > 0, odds, 1)  # a scale of zero could hold nothing
    higher = happens(odds[:, None], first, seed)[:, 0]
    return indices[below + higher].to(torch.uint8), low.clamp(min=0), odds * higher


def neighbours(values: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The index of the sorted level below each value, and how far it lies towards the next."""
    below = rank_among(values, levels[1:-1])
    offsets = values - levels.index_select(0, below)
    return below, offsets.mul_(_inverse(levels.diff()).index_select(0, below)).clamp_(0, 1)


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
    return draws.float().add_(_DRAWS / 2 + 0.5).lt_(odds * _DRAWS).int()


def _inverse(divisors: Tensor) -> Tensor:
    return torch.where(divisors.abs() < torch.finfo(divisors.dtype).tiny, 0, 1 / divisors)


def _rows_of(flat: Tensor, width: int) -> Tensor:
    return F.pad(flat, (0, -len(flat) % width)).view(-1, width)


def _apply(edit: Edit, rows: slice, values: Tensor) -> None:
    edit(rows, values)
    require_finite_sum(values)


def require_finite_sum(values: Tensor, dtype: torch.dtype = torch.float32) -> None:
    extremes = torch.stack(values.aminmax())
    if extremes.to(dtype).isfinite().all():
        return
    problem = "the sum is not finite"
    if extremes.isfinite().all():
        problem = f"the sum overflows {dtype}. Merge to torch.bfloat16"
    raise ValueError(f"NaNs detected in the merged weights: {problem}.")


def chunk_values(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _CHUNK


def row_chunks(rows: int, columns: int, alignment: int, values: int) -> list[slice]:
    """Ranges of rows of about so many values. Each starts at a multiple of `alignment` values."""
    unit = alignment // math.gcd(alignment, columns)
    step = unit * max(1, values // (unit * columns))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
