"""Validation of 4-bit state. Valid state costs one host sync, or two with float storage."""

import math
from dataclasses import replace

import torch

from safeq.weights.bnb.checks import (
    Fields4bit,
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
    spread_step,
    to_host,
)
from safeq.weights.bnb.formats import BLOCKSIZES, CODEBOOKS, NESTED_BLOCKSIZE, STORAGES
from safeq.weights.bnb.write import join_tables
from safeq.weights.format import (
    DTYPES,
    PUBLISHED,
    SCALE_CODEBOOK_AT,
    SCALE_OFFSET_AT,
    SCALE_SCALES_AT,
    SCHEMES,
    Format,
    Kind,
    QuantizedWeight,
    Shape,
    stored_shape,
)

_BYTES_EXAMINED = 1 << 15


def validate_4bit(fields: Fields4bit) -> Reading:
    repairs: list[Repair] = []
    shape = _validate_shape(fields, repairs)
    absmax = require_tensor(fields.absmax, "absmax")
    transposed = _is_transposed(absmax, shape, fields)
    if transposed and getattr(fields.packed, "shape", None) == (shape[0], shape[1] // 2):
        fields = replace(fields, repacked=True)  # even if the flag was lost
    data, storage = _validate_bytes(fields, shape, repairs)

    scales = _scales(absmax.T if transposed else absmax, fields, data.device, repairs)
    repairs += note_irregular(absmax, "absmax", data)
    nested = scales.dtype == torch.uint8
    parts = [_codebook(fields, data, repairs)]
    nested_blocksize = 0
    if nested:
        parts += _second_level(fields, data, repairs)
        nested_blocksize = _nested_blocksize(fields, len(scales), len(parts[-1]), repairs)
    tables = join_tables(parts)

    ends = () if nested else scales.aminmax()
    host_tables, some_bytes, some_scales, *host_ends = to_host(
        tables, spread(data), spread(scales), *ends
    )
    _require_finite(host_tables)
    if nested:
        step = spread_step(len(scales))
        some_scales, host_ends = _dequantize_sample(
            host_tables, some_scales, step, nested_blocksize
        )

    code = host_tables[:SCALE_CODEBOOK_AT]
    kind = _kind(fields, code, data, repairs)
    if kind in CODEBOOKS and not torch.equal(code, CODEBOOKS[kind]):
        code = CODEBOOKS[kind]
        tables = torch.cat([code.to(tables.device), tables[SCALE_CODEBOOK_AT:]])
        repairs.append(Repair(f"The codebook was not exactly {kind}'s."))
    offset = float(host_tables[SCALE_OFFSET_AT]) if nested else None
    sample = Sample(some_bytes.tolist(), some_scales.tolist(), offset)
    least, most = map(float, host_ends)
    _require_valid_scales(least, most, sample, kind)

    blocksize = _blocksize(fields, shape, len(scales), data, code, repairs)
    dtype = fields.dtype
    if dtype not in DTYPES:
        repairs.append(Repair(f"dtype was {show(dtype)}; float32 loses nothing."))
        dtype = torch.float32
    form = Format(kind, *shape, dtype, blocksize, nested_blocksize)
    weight = QuantizedWeight.trusted(form, data, scales, tables)
    form.scheme.validate(weight)
    return Reading(weight, sample, repairs, storage)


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
        if stated == NESTED_BLOCKSIZE or count == 1 or -(-blocks // NESTED_BLOCKSIZE) != count:
            return stated
    elif -(-blocks // NESTED_BLOCKSIZE) == count:
        repairs.append(Repair(f"nested_blocksize was {show(stated)}; the scales say 256."))
        return NESTED_BLOCKSIZE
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


def _dequantize_sample(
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


def _require_valid_scales(least: float, most: float, sample: Sample, kind: Kind) -> None:
    if not abs(least) + abs(most) < float("inf"):
        raise fault("bad-scales", "absmax", "finite scales", f"values from {least} to {most}")
    # Double quantization can leave a scale just below zero. Some custom codebooks sign theirs.
    if kind in CODEBOOKS and least < -0.05 * most:
        raise fault("bad-scales", "absmax", "magnitudes", f"a scale of {least:.3g}")
    if least == most == 0 and len(set(sample.data)) > 2:
        raise fault("bad-scales", "absmax", "the scales of a weight that is not zero", "only zeros")


def _kind(
    fields: Fields4bit, code: torch.Tensor, data: torch.Tensor, repairs: list[Repair]
) -> Kind:
    stored, stated = _codebook_kind(code), fields.quant_type
    if code.min() == code.max():
        raise fault("invalid-state", "quant_map (code)", "16 levels", f"only {float(code[0])}")
    if stated in PUBLISHED:
        if not torch.equal(code, SCHEMES[stated].codebook):  # type: ignore[arg-type]
            raise fault("invalid-state", "quant_map (code)", f"{stated}'s values", "others")
        return stated
    if stated not in tuple(CODEBOOKS):
        repairs.append(Repair(f"quant_type was {show(stated)}; the codebook is {stored}."))
        return stored
    if stored == stated or stored not in CODEBOOKS:
        return stored
    kind = _likely_kind(data) or (stored if fields.layer_quant_type == stored else None)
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
        if size in (fields.layer_blocksize, _likely_blocksize(data, code)):
            repairs.append(Repair(f"blocksize was {show(stated)}; the scales say {size}."))
            return size
    if type(stated) is not int or stated not in BLOCKSIZES:
        raise fault("invalid-state", "blocksize", "a power of two from 32 to 4096", show(stated))
    expected = f"{-(-weights // stated)} scales for {weights} weights at blocksize {stated}"
    raise fault("wrong-size", "absmax", expected, str(count))


def _validate_shape(fields: Fields4bit, repairs: list[Repair]) -> Shape:
    """Rows and columns. A state of another rank counts as a matrix of its last dimension."""
    stated, layer = fields.shape, fields.layer_shape
    valid = (
        isinstance(stated, list | tuple)
        and 0 < len(stated) <= 8
        and all(type(size) is int and 0 < size < 2**40 for size in stated)
    )
    if layer is None:
        if not valid:
            raise fault("invalid-state", "shape", "a list of positive sizes", show(stated))
        return stored_shape(stated, fields.quant_type)
    if valid and tuple(stated) == layer:
        return layer
    if valid and len(stated) == 2:
        found, count = str(list(stated)), math.prod(stated)
        if count == math.prod(layer):  # the bytes fit both
            raise fault("invalid-state", "shape", f"the layer's {list(layer)}", found)
        if stated[1] == 1 and math.prod(layer) / count in (2, 4, 8):
            found += ", the shape of packed bytes: they were quantized again"
            raise fault("requantized", "shape", str(list(layer)), found)
        if (
            getattr(fields.packed, "nbytes", None)
            == (count + 1) // 2
            != (math.prod(layer) + 1) // 2
        ):
            raise other_size("shape", f"the layer's {list(layer)}", found)
    repairs.append(Repair(f"shape was {show(stated)}; the layer and its bytes say {list(layer)}."))
    return layer


def _validate_bytes(
    fields: Fields4bit, shape: Shape, repairs: list[Repair]
) -> tuple[torch.Tensor, torch.dtype]:
    """The packed weight as flat uint8 in the standard order, and the dtype to keep it as."""
    packed = require_tensor(fields.packed, "weight")
    size = (math.prod(shape) + 1) // 2
    flat = packed.reshape(-1).contiguous()
    if packed.dtype in STORAGES and len(flat) == -(-size // packed.itemsize):
        if packed.is_floating_point():
            _refuse_cast(flat, fields.layer_storage)
        data, storage = flat.view(torch.uint8)[:size], packed.dtype
    else:
        data, storage = _undo_cast(flat, size, shape, fields.layer_storage)
        repairs.append(Repair(f"The packed bytes had been cast to {packed.dtype}, without loss."))

    if fields.repacked:
        if shape[0] % 32 or shape[1] % 2:
            expected = "a multiple of 32 rows in a weight repacked for the CPU"
            raise fault("invalid-state", "packing_format_for_cpu", expected, str(list(shape)))
        repairs.append(Repair("bitsandbytes had repacked the weight for the CPU.", "cpu-repacked"))
        data = _undo_cpu_repacking(data, *shape)
        if fields.layer_storage in STORAGES:
            storage = fields.layer_storage
    elif packed.shape != (packed.numel(), 1) or not packed.is_contiguous():
        repairs.append(Repair("The packed bytes were not one contiguous column."))
    return data, storage


def _refuse_cast(flat: torch.Tensor, declared: object) -> None:
    cast = _was_cast(flat)
    if cast or (cast is None and declared in STORAGES[2:] and declared != flat.dtype):
        found = f"{flat.dtype} values that a cast between float dtypes has rounded"
        raise fault("cast-bytes", "weight", "the packed bytes as quantized", found)


def _undo_cast(
    flat: torch.Tensor, size: int, shape: Shape, declared: object
) -> tuple[torch.Tensor, torch.dtype]:
    """The bytes of a tensor that has the right number of elements for another dtype."""
    if len(flat) == size and flat.dtype != torch.bool and holds_integers(flat, 0, 255):
        return flat.to(torch.uint8), torch.uint8
    if flat.dtype == torch.float32 and len(flat) == (size + 1) // 2:
        # Widening bfloat16 appends zeros. A cast back would not do: it rewrites NaN patterns.
        halves = flat.view(torch.int16).view(-1, 2)
        if declared != torch.float16 and not halves[:, 0].any():
            upper = halves[:, 1].contiguous().view(torch.bfloat16)
            _refuse_cast(upper, declared)
            return upper.view(torch.uint8)[:size], torch.bfloat16
        # Widening float16 is exact too, but for NaN patterns.
        narrow = flat.half()
        if declared == torch.float16 and torch.equal(narrow.float(), flat):
            return narrow.view(torch.uint8)[:size], torch.float16
    cast = isinstance(declared, torch.dtype) and declared != flat.dtype
    expected = f"{size} packed bytes for a {shape[0]} x {shape[1]} weight"
    found = f"{flat.numel() * flat.itemsize} ({show(flat)})"
    raise fault("cast-bytes" if cast else "wrong-size", "weight", expected, found)


def _codebook_kind(code: torch.Tensor) -> Kind:
    """Which codebook 16 floats on the CPU are, even after a cast to 16 bits."""
    for kind, scheme in SCHEMES.items():
        if scheme.bits != 4 or kind in PUBLISHED or (exact := scheme.codebook) is None:
            continue
        if torch.equal(code, exact) or torch.allclose(code, exact, rtol=2**-8, atol=0):
            return kind
    return "custom"


def _likely_kind(data: torch.Tensor) -> Kind | None:
    """NF4 or FP4, if the bytes tell: weights come in both signs, which the two encode apart."""
    nibbles = _leading_nibbles(data)
    counts = torch.bincount(nibbles, minlength=16)
    as_nf4 = int((counts - counts.flip(0)).abs().sum())
    as_fp4 = int((counts - counts.roll(8)).abs().sum())
    if len(nibbles) < 1024 or 2 * min(as_nf4, as_fp4) >= max(as_nf4, as_fp4):
        return None
    return "nf4" if as_nf4 < as_fp4 else "fp4"


def _likely_blocksize(data: torch.Tensor, code: torch.Tensor) -> int | None:
    """The smallest blocksize at which every block holds the ±1 that its largest weight became."""
    magnitudes = code.abs()[_leading_nibbles(data)]
    for size in BLOCKSIZES:
        blocks = len(magnitudes) // size
        if blocks < 16:
            break
        peaks = magnitudes[: blocks * size].view(blocks, size).amax(1)
        if ((peaks == 1) | (peaks == 0)).all():
            return size
    return None


def _was_cast(packed: torch.Tensor) -> bool | None:
    """Whether bytes typed as floats have passed through another float dtype. None: too few to say.

    Packed bytes are arbitrary bit patterns, and most of those do not survive a cast. Values that
    all survive one have been through it already.
    """
    words = spread(packed.reshape(-1), 512).cpu().float()
    words = words[words.isfinite()].unique()
    if len(words) < 40:
        return None
    others = {torch.float16, torch.bfloat16} - {packed.dtype}
    return any((words.to(dtype).float() == words).float().mean() > 0.97 for dtype in others)


def _undo_cpu_repacking(data: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Standard bytes from the AVX512 order, in which a byte pairs rows r and r + 16."""
    tiles = data.view(rows // 32, columns // 2, 1, 16, 2)
    nibbles = torch.cat([tiles & 15, tiles >> 4], dim=2)
    return (nibbles[..., 0] << 4 | nibbles[..., 1]).permute(0, 2, 3, 1).reshape(-1)


def _leading_nibbles(data: torch.Tensor) -> torch.Tensor:
    leading = data[:_BYTES_EXAMINED].cpu().long()
    return torch.stack([leading >> 4, leading & 15], dim=1).flatten()
