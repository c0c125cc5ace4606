"""Decoding a weight in plain torch: slow, but for any format and device."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeq.backends.sizes import ceil_div
from safeq.weights import QuantizedWeight
from safeq.weights.format import SCALE_SCALES_AT
from safeq.weights.layouts import untile
from safeq.weights.nested import nested_scales, second_level

# Weights decoded at once. On a CPU the float32 steps then stay in the cache; on a GPU they stay
# small beside the result.
CPU_CHUNK, GPU_CHUNK = 2**20, 2**23


def block_scales(weight: QuantizedWeight, start: int, stop: int) -> Tensor:
    """The float32 scales of a 4-bit weight's blocks from `start` up to `stop`."""
    size, scales = weight.format.nested_blocksize, weight.scales[start:stop]
    if not size or weight.tables is None:
        return scales
    return nested_scales(scales, weight.tables, size, start)


def row_range(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """Those rows of a row-major weight, sharing its bytes. Row `start` must begin a block."""
    form, tables = weight.format._replace(out_features=stop - start), weight.tables
    first, last = start * form.in_features, stop * form.in_features
    if tables is None:
        return QuantizedWeight.trusted(form, weight.data[first:last], weight.scales[start:stop])
    data = weight.data[first // 2 : ceil_div(last, 2)]
    first, last = first // form.blocksize, ceil_div(last, form.blocksize)
    size = form.nested_blocksize
    if size and first % size == 0:
        outer = second_level(tables)[2][first // size : ceil_div(last, size)]
        tables = torch.cat([tables[:SCALE_SCALES_AT], outer])
        return QuantizedWeight.trusted(form, data, weight.scales[first:last], tables)
    scales = block_scales(weight, first, last)
    return QuantizedWeight.trusted(form._replace(nested_blocksize=0), data, scales, tables[:16])


def slices(weight: QuantizedWeight, values: int) -> Iterator[QuantizedWeight]:
    """The weight in row-major parts of about so many values."""
    form = weight.format
    n, k = form.out_features, form.in_features
    if form.layout != "row":
        integers = untile(weight.data, form.layout, n, k).view(-1)
        weight = QuantizedWeight.trusted(form._replace(layout="row"), integers, weight.scales)
    aligned = form.blocksize // math.gcd(form.blocksize, k) or 1
    rows = max(values // k, 1)
    # cuBLAS is slower on a part of its output that does not start on a multiple of 16 bytes.
    rows = ceil_div(rows // 64 * 64 or rows, aligned) * aligned
    if rows >= n:
        yield weight
    else:
        yield from (row_range(weight, start, min(start + rows, n)) for start in range(0, n, rows))


def gather(weight: QuantizedWeight, tables: Tensor) -> Tensor:
    """A 4-bit weight's float32 values, looked up byte by byte."""
    blocksize, scales = weight.format.blocksize, block_scales(weight, 0, len(weight.scales))
    # bitsandbytes stores the even element in the high nibble.
    pairs = torch.cartesian_prod(tables[:16], tables[:16])
    padded = pad(weight.data, (0, len(scales) * blocksize // 2 - len(weight.data)))
    values = pairs.index_select(0, padded.int()).view(-1, blocksize).mul_(scales[:, None])
    return values.flatten()[: weight.shape.numel()].view(weight.shape)


def decode(weight: QuantizedWeight, dtype: torch.dtype, chunk: int = GPU_CHUNK) -> Tensor:
    """[out_features, in_features], computed in float32 and rounded once."""
    out, start = weight.data.new_empty(weight.shape, dtype=dtype), 0
    for part in slices(weight, chunk):
        if part.tables is None:
            values = part.data.view(part.shape).float().mul_(part.scales[:, None]).mul_(1 / 127)
        else:
            values = gather(part, part.tables)
        out[start : start + len(values)] = values
        start += len(values)
    return out
