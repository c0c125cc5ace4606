"""Validation of a 4-bit weight's shape and packed bytes."""

import math

import torch

from safeq.weights.faults import fault, other_size, require_tensor, show
from safeq.weights.fields import Fields4bit, Repair, Shape, holds_integers
from safeq.weights.nibbles import undo_cpu_repacking, was_cast

STORAGES = (torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.float32)


def resolve_shape(fields: Fields4bit, repairs: list[Repair]) -> Shape:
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
        return math.prod(stated[:-1]), stated[-1]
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


def resolve_bytes(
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
        data = undo_cpu_repacking(data, *shape)
        if fields.layer_storage in STORAGES:
            storage = fields.layer_storage
    elif packed.shape != (packed.numel(), 1) or not packed.is_contiguous():
        repairs.append(Repair("The packed bytes were not one contiguous column."))
    return data, storage


def _refuse_cast(flat: torch.Tensor, declared: object) -> None:
    cast = was_cast(flat)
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
