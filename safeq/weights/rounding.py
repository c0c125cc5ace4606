"""Putting a small change into a quantized weight without losing it.

The weight already sits on its grid, so the nearest code is nearly always the old one. Here each
value goes to one of its two neighbours instead, with the odds that keep its mean.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from safeq.weights.format import SCALE_CODEBOOK_AT
from safeq.weights.history import checksum
from safeq.weights.layouts import untile
from safeq.weights.nested import nested_scales, second_level
from safeq.weights.quantized import QuantizedWeight

Edit = Callable[[slice, Tensor], object]  # changes some rows' float32 values in place

# Values that are in float32 at once. On a CPU they then stay in the cache.
_CHUNK, _CPU_CHUNK = 1 << 22, 1 << 18
# Draws are this coarse so that float32's own error never moves a value that is on the grid.
_DRAWS = 1 << 14


def fingerprint(weight: QuantizedWeight) -> int:
    """A number that changes with the weight's bytes, and with their order. It syncs the host."""
    parts = [
        t.view(torch.uint8) for t in (weight.data, weight.scales, weight.tables) if t is not None
    ]
    return hash(tuple(checksum(part[::step].contiguous()) for part in parts for step in (1, 61)))


@torch.no_grad()
def requantize(weight: QuantizedWeight, edit: Edit) -> QuantizedWeight:
    """A new weight in the same format that equals the edited one on average.

    The draws depend on `weight` alone: the result repeats, and torch's random state is untouched.
    """
    generator = torch.Generator(weight.data.device).manual_seed(fingerprint(weight))
    convert = _int8 if weight.format.kind == "int8" else _four_bit
    return convert(weight, edit, generator)


def _int8(weight: QuantizedWeight, edit: Edit, generator: torch.Generator) -> QuantizedWeight:
    form = weight.format
    old = untile(weight.data, form.layout, *weight.shape)
    data, scales = torch.empty_like(old), torch.empty_like(weight.scales)
    for rows in row_chunks(form.out_features, form.in_features, 1, chunk_values(data.device)):
        values = old[rows] * (weight.scales[rows, None] / 127)
        _apply(edit, rows, values)
        scales[rows] = values.abs().amax(1)  # as in bitsandbytes, every row reaches ±127
        steps = _ratio(values, scales[rows, None] / 127)
        below = steps.floor()
        data[rows] = (below + _happens(steps - below, generator)).clamp(-127, 127)
    return replace(weight, format=form._replace(layout="row"), data=data.view(-1), scales=scales)


def _four_bit(weight: QuantizedWeight, edit: Edit, generator: torch.Generator) -> QuantizedWeight:
    form = weight.format
    assert weight.tables is not None
    data, scales, tables = (
        torch.empty_like(weight.data),
        weight.scales.clone(),
        weight.tables.clone(),
    )
    code = tables[:SCALE_CODEBOOK_AT]
    levels, codes = code.sort(stable=True)  # FP4's codebook is not in order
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
        nibbles = torch.stack([packed >> 4, packed & 15], dim=1).view(-1)
        values = _rows_of(code[nibbles[: stop - start].int()], size) * old[:, None]
        _apply(edit, rows, values.view(-1)[: stop - start].view(-1, form.in_features))

        # A block keeps its scale while that covers it: another scale moves all of its values.
        needed = torch.maximum(values.abs().amax(1) / reach, old.abs())
        if group:
            scales[blocks], low, odds = _draw_scales(needed, tables, group, blocks.start, generator)
            new = nested_scales(scales[blocks], tables, group, blocks.start)
            # What exceeds the lower scale is cut off, or else magnified to make up for the cuts.
            limit = low[:, None] * reach
            within = values.clamp(-limit, limit)
            values = within + _ratio(values - within, odds[:, None])
        else:
            new = scales[blocks] = needed
        below, odds = _neighbours(_ratio(values, new[:, None]).view(-1), levels)
        nibbles = codes.to(torch.uint8)[below + _happens(odds, generator)]
        data[pairs] = (nibbles[0::2] << 4 | nibbles[1::2])[: len(packed)]
    return replace(weight, data=data, scales=scales, tables=tables)


def _draw_scales(
    needed: Tensor, tables: Tensor, group: int, first: int, generator: torch.Generator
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
    below, odds = _neighbours(
        _ratio(centred, outer.repeat_interleave(group)[: len(needed)]), levels
    )
    low = nested_scales(indices[below], tables, group, first)
    odds = torch.where(low > 0, odds, 1)  # a scale of zero could hold nothing
    higher = _happens(odds, generator)
    return indices[below + higher].to(torch.uint8), low.clamp(min=0), odds * higher


def _neighbours(values: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The index of the sorted level below each value, and how far it lies towards the next."""
    below = torch.bucketize(values, levels[1:-1], out_int32=True)
    return below, _ratio(values - levels[below], levels.diff()[below]).clamp(0, 1)


def _happens(odds: Tensor, generator: torch.Generator) -> Tensor:
    draws = torch.empty_like(odds).random_(_DRAWS, generator=generator)
    return draws + 0.5 < odds * _DRAWS


def _ratio(values: Tensor, divisors: Tensor) -> Tensor:
    return torch.where(divisors == 0, 0, values / divisors)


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
