"""The two ways to lay out a weight: 8 bits with a scale for each row, and 4 bits in blocks."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from safeq.weights.format import (
    SCALE_CODEBOOK_AT,
    SCALE_OFFSET_AT,
    SCALE_SCALES_AT,
    Edit,
    Format,
    Layout,
    QuantizedWeight,
    Scheme,
)
from safeq.weights.rounding import (
    DRAWS,
    chunk_values,
    happens,
    neighbours,
    reciprocal,
    require_finite_sum,
    row_chunks,
)

# cuBLASLt's tiled int8 layouts, which bitsandbytes used up to 0.44.
LAYOUTS: tuple[Layout, ...] = ("row", "col32", "col_turing", "col_ampere")  # by weight_format
ROW_MULTIPLE: dict[Layout, int] = {"col32": 1, "col_turing": 8, "col_ampere": 32}


class Int8(Scheme):
    """Integers within ±127, and each row's largest magnitude as its scale."""

    bits = 8

    def describe(self, form: Format) -> str:
        return self.name if form.layout == "row" else f"{self.name} in the {form.layout} layout"

    def supports(self, form: Format) -> bool:
        return form.layout in LAYOUTS and form.blocksize == form.nested_blocksize == 0

    def tensors(self, form: Format) -> dict[str, tuple[torch.dtype, int]]:
        size = math.prod(padded_shape(form.layout, form.out_features, form.in_features))
        return {"data": (torch.int8, size), "scales": (torch.float32, form.out_features)}

    def blocks_of(self, values: Tensor, blocksize: int) -> Tensor:
        return values

    def row_major(self, weight: QuantizedWeight) -> QuantizedWeight:
        form = weight.format
        if form.layout == "row":
            return weight
        integers = untile(weight.data, form.layout, *weight.shape).view(-1)
        return QuantizedWeight.trusted(form._replace(layout="row"), integers, weight.scales)

    def row_range(self, weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
        form = weight.format._replace(out_features=stop - start)
        data = weight.data[start * form.in_features : stop * form.in_features]
        return QuantizedWeight.trusted(form, data, weight.scales[start:stop])

    def dequantize(self, weight: QuantizedWeight) -> Tensor:
        return weight.data.view(weight.shape).float().mul_(weight.scales[:, None]).mul_(1 / 127)

    def requantize(self, weight: QuantizedWeight, edit: Edit, seed: int) -> QuantizedWeight:
        form = weight.format
        old = untile(weight.data, form.layout, *weight.shape)
        data, scales = torch.empty_like(old), torch.empty_like(weight.scales)
        for rows in row_chunks(form.out_features, form.in_features, 1, chunk_values(data.device)):
            values = old[rows] * (weight.scales[rows, None] / 127)
            _edit_rows(edit, rows, values)
            scales[rows] = values.abs().amax(1)  # as in bitsandbytes, every row reaches ±127
            steps = values.mul_(reciprocal(scales[rows, None] / 127))
            below = steps.floor()
            data[rows] = (below + happens(steps - below, rows.start, seed)).clamp(-127, 127)
        return replace(
            weight, format=form._replace(layout="row"), data=data.view(-1), scales=scales
        )


class FourBit(Scheme):
    """Indices into 16 values, two a byte, and a scale for each block of the flattened weight.

    Under double quantization ("nested"), the scales are 8-bit indices into a second table.
    """

    bits = 4

    def describe(self, form: Format) -> str:
        levels = "double" if form.nested_blocksize else "single"
        return f"{self.name}, {levels} quant, blocksize {form.blocksize}"

    def supports(self, form: Format) -> bool:
        nested = form.nested_blocksize == 0 or _is_blocksize(form.nested_blocksize)
        return form.layout == "row" and _is_blocksize(form.blocksize) and nested

    def tensors(self, form: Format) -> dict[str, tuple[torch.dtype, int]]:
        count, nested = form.out_features * form.in_features, form.nested_blocksize
        blocks = -(-count // form.blocksize)
        entries = SCALE_SCALES_AT + -(-blocks // nested) if nested else SCALE_CODEBOOK_AT
        return {
            "data": (torch.uint8, (count + 1) // 2),
            "scales": (torch.uint8 if nested else torch.float32, blocks),
            "tables": (torch.float32, entries),
        }

    def blocks_of(self, values: Tensor, blocksize: int) -> Tensor:
        flat = values.reshape(-1)
        return flat[: len(flat) // blocksize * blocksize].view(-1, blocksize)

    def row_range(self, weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
        form, tables = weight.format._replace(out_features=stop - start), weight.tables
        assert tables is not None
        first, last = start * form.in_features, stop * form.in_features
        data = weight.data[first // 2 : -(-last // 2)]
        first, last = first // form.blocksize, -(-last // form.blocksize)
        size = form.nested_blocksize
        if size and first % size == 0:
            outer = second_level(tables)[2][first // size : -(-last // size)]
            tables = torch.cat([tables[:SCALE_SCALES_AT], outer])
            return QuantizedWeight.trusted(form, data, weight.scales[first:last], tables)
        scales, code = block_scales(weight, first, last), tables[:SCALE_CODEBOOK_AT]
        return QuantizedWeight.trusted(form._replace(nested_blocksize=0), data, scales, code)

    def dequantize(self, weight: QuantizedWeight) -> Tensor:
        assert weight.tables is not None
        blocksize, scales = weight.format.blocksize, block_scales(weight, 0, len(weight.scales))
        code = weight.tables[:SCALE_CODEBOOK_AT]
        by_byte = torch.cartesian_prod(code, code)  # the even element is in the high nibble
        padded = F.pad(weight.data, (0, len(scales) * blocksize // 2 - len(weight.data)))
        values = by_byte.index_select(0, padded.int()).view(-1, blocksize).mul_(scales[:, None])
        return values.flatten()[: weight.shape.numel()].view(weight.shape)

    def requantize(self, weight: QuantizedWeight, edit: Edit, seed: int) -> QuantizedWeight:
        form = weight.format
        assert weight.tables is not None
        data = torch.empty_like(weight.data)
        scales, tables = weight.scales.clone(), weight.tables.clone()
        code = tables[:SCALE_CODEBOOK_AT]
        levels, codes = code.sort(stable=True)  # FP4's codebook is not in order
        by_byte = torch.cartesian_prod(code, code)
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
            _edit_rows(edit, rows, values.view(-1)[: stop - start].view(-1, form.in_features))

            scales[blocks], new, values = self.rescale(
                form, values, old, tables, blocks.start, ~seed
            )
            below, odds = neighbours(values.mul_(reciprocal(new)[:, None]).view(-1), levels)
            below += happens(odds.view(-1, size), blocks.start, seed).view(-1)
            nibbles = codes.to(torch.uint8).index_select(0, below)
            data[pairs] = (nibbles[0::2] << 4 | nibbles[1::2])[: len(packed)]
        return replace(weight, data=data, scales=scales, tables=tables)

    def rescale(
        self, form: Format, values: Tensor, old: Tensor, tables: Tensor, first: int, seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Scales for the blocks from `first` on, as stored and as floats, and the values to round.

        A block keeps its `old` scale while that covers it: another scale moves all of its values.
        """
        least, most = tables[:SCALE_CODEBOOK_AT].aminmax()
        if (reach := float(torch.minimum(-least, most))) <= 0:
            raise ValueError("Cannot round into a 4-bit codebook whose values all have one sign.")
        needed = torch.maximum(values.abs().amax(1) / reach, old.abs())
        if not (group := form.nested_blocksize):
            return needed, needed, values
        indices, low, odds = _draw_scales(needed, tables, group, first, seed)
        values = cut_or_magnified(values, low * -reach, low * reach, odds)
        return indices, nested_scales(indices, tables, group, first), values


def cut_or_magnified(blocks: Tensor, least: Tensor, most: Tensor, odds: Tensor) -> Tensor:
    """What exceeds a block's lower scale is cut off, or else magnified to make up for that.

    `odds` are those of the higher scale where it was taken, and elsewhere 0.
    """
    within = blocks.clamp(least[:, None], most[:, None])
    return within.addcmul_(blocks.sub_(within), reciprocal(odds)[:, None])


def swap_nibbles(data: Tensor) -> Tensor:
    """A copy of flat bytes. Published formats have the even element in the low nibble."""
    swapped, step = torch.empty_like(data), 4 * chunk_values(data.device)
    for part, out in zip(data.split(step), swapped.split(step), strict=True):
        torch.bitwise_right_shift(part, 4, out=out).add_(part, alpha=16)
    return swapped


def padded_shape(layout: Layout, rows: int, columns: int) -> tuple[int, int]:
    """The nominal shape of the zero-padded buffer."""
    if layout == "row":
        return rows, columns
    multiple = ROW_MULTIPLE[layout]
    return -(-rows // multiple) * multiple, -(-columns // 32) * 32


def untile(buffer: Tensor, layout: Layout, rows: int, columns: int) -> Tensor:
    """The contiguous row-major [rows, columns] matrix that `buffer` holds."""
    if layout == "row":
        return buffer.view(rows, columns)
    height, width = padded_shape(layout, rows, columns)
    # Each layout is a stack of 32-column panels that permutes the digits of (row, column).
    if layout == "col32":
        matrix = buffer.view(width // 32, height, 32).permute(1, 0, 2)
    elif layout == "col_turing":
        matrix = buffer.view(width // 32, height // 8, 2, 8, 4, 4).permute(1, 4, 2, 0, 3, 5)
    else:
        matrix = buffer.view(width // 32, height // 32, 4, 4, 2, 32).permute(1, 3, 2, 4, 0, 5)
    return matrix.reshape(height, width)[:rows, :columns].contiguous()


def block_scales(weight: QuantizedWeight, start: int, stop: int) -> Tensor:
    """The float32 scales of a 4-bit weight's blocks from `start` up to `stop`."""
    size, scales = weight.format.nested_blocksize, weight.scales[start:stop]
    if not size or weight.tables is None:
        return scales
    return nested_scales(scales, weight.tables, size, start)


def second_level(tables: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of nested scales: their 256 values, their offset, and their own scales."""
    return (
        tables[SCALE_CODEBOOK_AT:SCALE_OFFSET_AT],
        tables[SCALE_OFFSET_AT],
        tables[SCALE_SCALES_AT:],
    )


def nested_scales(indices: Tensor, tables: Tensor, group: int, first: int) -> Tensor:
    """The float32 scales of the blocks from `first` on. Each `group` of them shares a scale."""
    codebook, offset, outer = second_level(tables)
    outer = outer[first // group : (first + len(indices) - 1) // group + 1].repeat_interleave(group)
    return codebook[indices.int()].mul_(outer[first % group :][: len(indices)]).add_(offset)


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
    outer.copy_(torch.where(widest > outer * (1 + 1 / DRAWS), widest, outer))
    below, odds = neighbours(
        centred * reciprocal(outer).repeat_interleave(group)[: len(needed)], levels
    )
    low = nested_scales(indices[below], tables, group, first)
    odds = torch.where(low > 0, odds, 1)  # a scale of zero could hold nothing
    higher = happens(odds[:, None], first, seed)[:, 0]
    return indices[below + higher].to(torch.uint8), low.clamp(min=0), odds * higher


def _rows_of(flat: Tensor, width: int) -> Tensor:
    return F.pad(flat, (0, -len(flat) % width)).view(-1, width)


def _edit_rows(edit: Edit, rows: slice, values: Tensor) -> None:
    edit(rows, values)
    require_finite_sum(values)


def _is_blocksize(size: Any) -> bool:
    return isinstance(size, int) and size >= 32 and size.bit_count() == 1
