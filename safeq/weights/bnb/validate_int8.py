"""Validation of LLM.int8 state, and telling its layout from the data.

bitsandbytes scales each row so that its largest weight becomes ±127. Read in a wrong layout, about
a third of the rows lack that value. Valid state costs two reductions and one host sync.
"""

import math

import torch

from safeq.weights.bnb.checks import (
    FieldsInt8,
    Reading,
    Repair,
    Sample,
    fault,
    holds_integers,
    note_irregular,
    other_size,
    require_floats,
    require_tensor,
    show,
    spread,
    to_host,
)
from safeq.weights.format import Format, Layout, QuantizedWeight, Shape
from safeq.weights.schemes import LAYOUTS, padded_shape, untile


def validate_int8(fields: FieldsInt8) -> Reading:
    repairs: list[Repair] = []
    stored = require_tensor(fields.data, "weight")
    data = _integers(stored, repairs)
    scales = require_floats(fields.scales, "SCB", data.device)
    repairs += note_irregular(fields.scales, "SCB", data)
    stated = _stated_layout(fields.layout)
    if fields.layer_shape is None and stored.dim() != 2:
        raise fault("wrong-size", "weight", "a matrix", show(stored))
    shape = fields.layer_shape or (len(scales), stored.shape[1])
    if stored.shape == (len(scales), shape[1]) != shape:
        raise other_size("weight", f"the layer's {list(shape)}", show(stored))
    if len(scales) != shape[0] or not len(scales):
        raise fault(
            "wrong-size", "SCB", f"{shape[0] or 'some'} scales, one a row", str(len(scales))
        )

    fitting = [layout for layout in LAYOUTS if _fits(stored, layout, shape)]
    if not fitting or not len(data):
        expected = f"{list(shape)}, with one row for each scale in SCB"
        raise fault("wrong-size", "weight", expected, show(stored))
    first = stated if stated in fitting else fitting[0]
    host_scales, peaks, some_bytes = to_host(scales, _peaks(data, first, shape), spread(data))
    _require_valid_scales(host_scales, peaks)
    live = host_scales > 0
    lacking = int((live & (peaks != 127)).sum())
    layout = first
    if stated not in fitting or lacking:
        layout = _likely_layout(data, shape, live, stated, fitting, lacking)

    if layout != "row" and fields.layer_shape is None:
        shape = shape[0], _unpadded_width(untile(data, layout, *shape), fields.likely_widths)
    if layout != "row" or stated != "row":
        label = "" if layout == stated else f", but labelled {stated}"
        repairs.append(Repair(f"The weight was in the {layout} layout{label}.", "tiled-layout"))
    form = Format("int8", *shape, torch.float32, layout=layout)
    weight = QuantizedWeight.trusted(form, data, scales)
    sample = Sample(some_bytes.tolist(), spread(host_scales).tolist())
    return Reading(weight, sample, repairs, torch.int8)


def holds_quantized_integers(floats: torch.Tensor) -> bool:
    """Whether a float weight is in fact int8 data that was cast."""
    return holds_integers(floats, -127, 127) and bool(floats.float().abs().max() == 127)


def _integers(stored: torch.Tensor, repairs: list[Repair]) -> torch.Tensor:
    if stored.dtype == torch.uint8:
        repairs.append(Repair("The weight was typed uint8."))
        stored = stored.view(torch.int8)
    elif stored.dtype != torch.int8:
        if not stored.numel() or not holds_quantized_integers(stored):
            raise fault("invalid-state", "weight", "int8 values", show(stored))
        repairs.append(Repair(f"The int8 values had been cast to {stored.dtype}, without loss."))
        stored = stored.to(torch.int8)
    if stored.dim() != 2:
        repairs.append(Repair("The weight was not a matrix."))
    return stored.reshape(-1).contiguous()


def _stated_layout(label: object) -> Layout:
    if isinstance(label, torch.Tensor) and label.numel() == 1 and not label.is_meta:
        label = label.item()
    if isinstance(label, str | int | float):
        for number, layout in enumerate(LAYOUTS):
            if label in (number, layout):
                return layout
    raise fault("invalid-state", "weight_format", f"0 to 3, or one of {LAYOUTS}", show(label))


def _fits(stored: torch.Tensor, layout: Layout, shape: Shape) -> bool:
    padded = padded_shape(layout, *shape)
    return stored.shape in (padded, (math.prod(padded),))


def _peaks(data: torch.Tensor, layout: Layout, shape: Shape) -> torch.Tensor:
    """The largest magnitude in each row."""
    matrix = untile(data, layout, *shape)
    return torch.maximum(matrix.amax(1).float(), -matrix.amin(1).float())


def _require_valid_scales(scales: torch.Tensor, peaks: torch.Tensor) -> None:
    bad = ~scales.isfinite() | (scales < 0)
    if bad.any():
        row = int(bad.int().argmax())
        raise fault("bad-scales", "SCB", "finite magnitudes", f"{float(scales[row])} in row {row}")
    live = scales[scales > 0]
    if not len(live):
        if peaks.any():
            raise fault(
                "bad-scales", "SCB", "the scales of a weight that is not zero", "only zeros"
            )
    elif (live == 127).all():
        found = "127 in every row: the integers were quantized again"
        raise fault("requantized", "SCB", "the float weight's row maxima", found)
    elif peaks.max() <= 8:
        found = f"at most {int(peaks.max())}, as when floats are copied into an int8 tensor"
        raise fault("invalid-state", "weight", "rows that reach ±127", found)


def _likely_layout(
    data: torch.Tensor,
    shape: Shape,
    live: torch.Tensor,
    stated: Layout,
    fitting: list[Layout],
    lacking: int,
) -> Layout:
    """The layout of data that does not look quantized in the one it claims."""
    if stated in fitting and not _is_evidence(data, int(live.sum()), lacking):
        return stated
    passing = [
        layout for layout in fitting if (_peaks(data, layout, shape).cpu()[live] == 127).all()
    ]
    if not passing:
        if stated in fitting:
            return stated  # from a quantizer that does not use the whole range in each row
        found = f"{len(data)} values, as in a padded tiled layout, but fitting none"
        raise fault("wrong-size", "weight", str(list(shape)), found)
    matrix = untile(data, passing[0], *shape)
    if all(torch.equal(matrix, untile(data, other, *shape)) for other in passing[1:]):
        return passing[0]
    found = f"data tiled as {' or '.join(passing)}, which differ only in the order of rows"
    raise fault("tiled-layout", "weight", f"the {stated} layout", found)


def _is_evidence(data: torch.Tensor, rows: int, lacking: int) -> bool:
    """Whether `lacking` rows without ±127 are too many for another layout to fill by chance."""
    if data.min() == -128:  # bitsandbytes never writes it
        return False
    if lacking >= 8:
        return True
    extremes = int(torch.count_nonzero(data.abs() == 127))
    return rows >= 8 and extremes <= 1.5 * rows


def _unpadded_width(matrix: torch.Tensor, likely: frozenset[int]) -> int:
    """A checkpoint does not record it, but padding is zero and narrower than a tile."""
    width = matrix.shape[1]
    used = matrix[:, -32:].ne(0).any(0).nonzero()
    least = width - 31 + int(used[-1]) if len(used) else width
    return min((size for size in likely if least <= size <= width), default=least)
