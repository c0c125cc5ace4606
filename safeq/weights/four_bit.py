"""Validation of NF4 and FP4 state. Healthy state costs one host sync, or two with float storage."""

from dataclasses import replace

import torch

from safeq.weights.faults import fault, require_floats, require_tensor, show
from safeq.weights.fields import (
    Fields4bit,
    Reading,
    Repair,
    Sample,
    Shape,
    holds_integers,
    note_irregular,
    spread,
    spread_step,
    to_host,
)
from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT, Format, Kind
from safeq.weights.nibbles import (
    BLOCKSIZES,
    CODEBOOKS,
    codebook_kind,
    likely_blocksize,
    likely_kind,
)
from safeq.weights.packed import resolve_bytes, resolve_shape
from safeq.weights.tables import joined
from safeq.weights.view import WeightView

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_NESTED_BLOCKSIZE = 256  # the only one that bitsandbytes has written


def resolve_4bit(fields: Fields4bit) -> Reading:
    repairs: list[Repair] = []
    shape = resolve_shape(fields, repairs)
    absmax = require_tensor(fields.absmax, "absmax")
    transposed = _is_transposed(absmax, shape, fields)
    if transposed and getattr(fields.packed, "shape", None) == (shape[0], shape[1] // 2):
        fields = replace(fields, repacked=True)  # even if the flag was lost
    data, storage = resolve_bytes(fields, shape, repairs)

    scales = _scales(absmax.T if transposed else absmax, fields, data.device, repairs)
    repairs += note_irregular(absmax, "absmax", data)
    nested = scales.dtype == torch.uint8
    parts = [_codebook(fields, data, repairs)]
    nested_blocksize = 0
    if nested:
        parts += _second_level(fields, data, repairs)
        nested_blocksize = _nested_blocksize(fields, len(scales), len(parts[-1]), repairs)
    tables = joined(parts)

    ends = () if nested else scales.aminmax()
    host_tables, some_bytes, some_scales, *host_ends = to_host(
        tables, spread(data), spread(scales), *ends
    )
    _require_finite(host_tables)
    if nested:
        step = spread_step(len(scales))
        some_scales, host_ends = _decode_sample(host_tables, some_scales, step, nested_blocksize)

    code = host_tables[:SCALE_CODEBOOK_AT]
    kind = _kind(fields, code, data, repairs)
    if kind != "custom" and not torch.equal(code, CODEBOOKS[kind]):
        code = CODEBOOKS[kind]
        tables = torch.cat([code.to(tables.device), tables[SCALE_CODEBOOK_AT:]])
        repairs.append(Repair(f"The codebook was not exactly {kind}'s."))
    offset = float(host_tables[SCALE_OFFSET_AT]) if nested else None
    sample = Sample(some_bytes.tolist(), some_scales.tolist(), offset)
    least, most = map(float, host_ends)
    _require_sound_scales(least, most, sample, kind)

    blocksize = _blocksize(fields, shape, len(scales), data, code, repairs)
    dtype = fields.dtype
    if dtype not in _DTYPES:
        repairs.append(Repair(f"dtype was {show(dtype)}; float32 loses nothing."))
        dtype = torch.float32
    form = Format(
        kind=kind,
        out_features=shape[0],
        in_features=shape[1],
        dtype=dtype,
        blocksize=blocksize,
        nested_blocksize=nested_blocksize,
    )
    return Reading(WeightView(form, data, scales, tables), sample, repairs, storage)


def _is_transposed(absmax: torch.Tensor, shape: Shape, fields: Fields4bit) -> bool:
    """CPU repacking leaves the scales as bfloat16 [blocks a row, rows], and saving keeps that."""
    sizes = [size for size in absmax.shape if size != 1]
    if len(sizes) <= 1:
        return False
    if absmax.dim() == 2 and sizes[1] == shape[0]:
        if sizes[0] != shape[0] or absmax.dtype == torch.bfloat16 or fields.repacked:
            return True
    elif sizes[0] == shape[0]:
        return False
    raise fault("invalid-state", "absmax", "a flat tensor, one scale a block", show(absmax))


def _scales(
    absmax: torch.Tensor, fields: Fields4bit, device: torch.device, repairs: list[Repair]
) -> torch.Tensor:
    """Flat float32 scales or uint8 indices. The values decide which, rather than the flag."""
    if not absmax.numel():
        raise fault("wrong-size", "absmax", "one scale a block", "an empty tensor")
    claimed = fields.nested or fields.nested_absmax is not None
    if absmax.dtype != torch.uint8:
        if not (claimed and holds_integers(absmax, 0, 255)):
            if claimed:
                repairs.append(Repair("absmax held plain scales in a state marked as nested."))
            return require_floats(absmax, "absmax", device)
        repairs.append(Repair(f"The scale indices had been cast to {absmax.dtype}."))
    if fields.nested_absmax is None:
        expected = "second-level scales, since absmax holds 8-bit indices"
        raise fault("missing-state", "nested_absmax (state2)", expected, "none")
    if not fields.nested:
        repairs.append(Repair("The state was nested but not marked so."))
    return absmax.to(device, torch.uint8).reshape(-1).contiguous()


def _table(
    value: object, name: str, length: int | None, data: torch.Tensor, repairs: list[Repair]
) -> torch.Tensor:
    table = require_floats(value, name, data.device)
    if length not in (None, len(table)):
        raise fault("wrong-size", name, f"{length} values", str(len(table)))
    repairs += note_irregular(require_tensor(value, name), name, data)
    return table


def _codebook(fields: Fields4bit, data: torch.Tensor, repairs: list[Repair]) -> torch.Tensor:
    if fields.code is None and fields.quant_type in tuple(CODEBOOKS):
        repairs.append(Repair(f"The codebook was missing; quant_type says {fields.quant_type}."))
        return CODEBOOKS[fields.quant_type].to(data.device, copy=True)
    return _table(fields.code, "quant_map (code)", 16, data, repairs)


def _second_level(
    fields: Fields4bit, data: torch.Tensor, repairs: list[Repair]
) -> list[torch.Tensor]:
    offset = fields.offset
    if type(offset) in (int, float) and abs(offset) < 1e38:
        offset = torch.tensor(float(offset), dtype=torch.float32, device=data.device)
    return [
        _table(fields.nested_code, "nested_quant_map (state2.code)", 256, data, repairs),
        _table(offset, "nested_offset", 1, data, repairs),
        _table(fields.nested_absmax, "nested_absmax (state2)", None, data, repairs),
    ]


def _nested_blocksize(fields: Fields4bit, blocks: int, count: int, repairs: list[Repair]) -> int:
    stated = fields.nested_blocksize
    if type(stated) is int and stated in BLOCKSIZES and -(-blocks // stated) == count:
        # Where the usual size fits as well but groups the scales otherwise, one of them is wrong.
        if stated == _NESTED_BLOCKSIZE or count == 1 or -(-blocks // _NESTED_BLOCKSIZE) != count:
            return stated
    elif -(-blocks // _NESTED_BLOCKSIZE) == count:
        repairs.append(Repair(f"nested_blocksize was {show(stated)}; the scales say 256."))
        return _NESTED_BLOCKSIZE
    expected = f"one value for every {show(stated)} of absmax's {blocks} scales"
    raise fault("wrong-size", "nested_absmax (state2)", expected, str(count))


def _require_finite(tables: torch.Tensor) -> None:
    finite = tables.isfinite()
    if finite.all():
        return
    first = int(finite.int().argmin())
    starts = {
        "nested_absmax (state2)": SCALE_SCALES_AT,
        "nested_offset": SCALE_OFFSET_AT,
        "nested_quant_map (state2.code)": SCALE_CODEBOOK_AT,
        "quant_map (code)": 0,
    }
    name = next(name for name, start in starts.items() if first >= start)
    raise fault("bad-scales", name, "finite values", str(float(tables[first])))


def _decode_sample(
    tables: torch.Tensor, indices: torch.Tensor, step: int, nested_blocksize: int
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The sampled scales, the least of them, and a bound on all scales."""
    outer, offset = tables[SCALE_SCALES_AT:], tables[SCALE_OFFSET_AT]
    if outer.min() < 0:
        found = f"{float(outer.min()):.3g}"
        raise fault("bad-scales", "nested_absmax (state2)", "magnitudes", found)
    code = tables[SCALE_CODEBOOK_AT:SCALE_OFFSET_AT]
    groups = torch.arange(len(indices), device="cpu") * step // nested_blocksize
    scales = code[indices.long()] * outer[groups] + offset
    return scales, [scales.min(), code.abs().max() * outer.max() + offset.abs()]


def _require_sound_scales(least: float, most: float, sample: Sample, kind: Kind) -> None:
    if not abs(least) + abs(most) < float("inf"):
        raise fault("bad-scales", "absmax", "finite scales", f"values from {least} to {most}")
    # Double quantization can leave a scale just below zero. Some custom codebooks sign theirs.
    if kind != "custom" and least < -0.05 * most:
        raise fault("bad-scales", "absmax", "magnitudes", f"a scale of {least:.3g}")
    if least == most == 0 and len(set(sample.data)) > 2:
        raise fault("bad-scales", "absmax", "the scales of a weight that is not zero", "only zeros")


def _kind(
    fields: Fields4bit, code: torch.Tensor, data: torch.Tensor, repairs: list[Repair]
) -> Kind:
    stored, stated = codebook_kind(code), fields.quant_type
    if code.min() == code.max():
        raise fault("invalid-state", "quant_map (code)", "16 levels", f"only {float(code[0])}")
    if stated not in tuple(CODEBOOKS):
        repairs.append(Repair(f"quant_type was {show(stated)}; the codebook is {stored}."))
        return stored
    if stored in ("custom", stated):
        return stored
    kind = likely_kind(data) or (stored if fields.layer_quant_type == stored else None)
    if kind is None:
        raise fault("invalid-state", "quant_type", f"{stored!r}, like the codebook", show(stated))
    repairs.append(
        Repair(f"quant_type was {stated} and the codebook {stored}; the data is {kind}.")
    )
    return kind


def _blocksize(
    fields: Fields4bit,
    shape: Shape,
    count: int,
    data: torch.Tensor,
    code: torch.Tensor,
    repairs: list[Repair],
) -> int:
    stated, weights = fields.blocksize, shape[0] * shape[1]
    fitting = [size for size in BLOCKSIZES if -(-weights // size) == count]
    if type(stated) is int and stated in fitting:
        return stated
    # Half of the scales also fit twice the blocksize, so their number needs a second witness.
    for size in fitting:
        if size in (fields.layer_blocksize, likely_blocksize(data, code)):
            repairs.append(Repair(f"blocksize was {show(stated)}; the scales say {size}."))
            return size
    if type(stated) is not int or stated not in BLOCKSIZES:
        raise fault("invalid-state", "blocksize", "a power of two from 32 to 4096", show(stated))
    expected = f"{-(-weights // stated)} scales for {weights} weights at blocksize {stated}"
    raise fault("wrong-size", "absmax", expected, str(count))
