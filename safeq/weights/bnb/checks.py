"""What the validators share: their input and result, and the errors for damage beyond repair."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from safeq.errors import QuantStateError
from safeq.weights.format import QuantizedWeight, Shape

_SAMPLE_SIZE = 64

_RELOAD = "Load the model again from a valid checkpoint, or quantize it again from float weights."

REMEDIES = {
    "missing-state": f"The quantized values alone do not reveal it. {_RELOAD}",
    "invalid-state": _RELOAD,
    "wrong-size": "Gather the weight if it is a shard, and load bytes and scales together. "
    + _RELOAD,
    "bad-scales": f"Check the float weights for NaN and for overflow in float16. {_RELOAD}",
    "cast-bytes": "Load the model again, and call safeq.patch before any cast: patched layers keep "
    "their packed bytes through .half() and .to(dtype).",
    "requantized": "Load the model again, and do not wrap quantized data in a new parameter.",
    "on-meta": "Load the weights, or attach accelerate's offload hooks, before running the layer.",
    "foreign-state": "Replace packed bytes and scales together, as load_state_dict does. If the "
    "change is deliberate, call safeq.unpatch before it and safeq.patch after it.",
    "edited-in-place": "Packed bytes are not numbers to compute with: load the model again, and "
    "update only parameters that require a gradient. If the change is deliberate, call "
    "safeq.unpatch and then safeq.patch.",
    "tied-and-quantized": "The checkpoint is valid. Load it again with this layer's name in "
    "llm_int8_skip_modules, or with safeq.load.",
    "dense-layer": "Nothing is damaged: use the layer's .weight as it is.",
    "tiled-layout": "Run `safeq convert SRC DST` on the checkpoint and load DST. If the "
    "checkpoint's weight_format was lost, add `--layout col_ampere`, which bitsandbytes used.",
}


@dataclass
class Fields4bit:
    """Unchecked: any field may hold anything."""

    packed: Any
    absmax: Any = None
    code: Any = None
    shape: Any = None
    dtype: Any = None
    blocksize: Any = None
    quant_type: Any = None
    nested: bool = False
    nested_absmax: Any = None
    nested_code: Any = None
    nested_blocksize: Any = None
    offset: Any = None
    repacked: bool = False  # by bitsandbytes, for AVX512 CPUs
    # What the layer says, which resolves some contradictions.
    layer_shape: Shape | None = None
    layer_blocksize: Any = None
    layer_quant_type: Any = None
    layer_storage: Any = None


@dataclass
class FieldsInt8:
    """Unchecked, like `Fields4bit`."""

    data: Any
    scales: Any
    layout: Any = "row"
    layer_shape: Shape | None = None
    likely_widths: frozenset[int] = frozenset()  # tell padding from zeros, if there is no layer


class Repair(NamedTuple):
    """Something that stock bitsandbytes would get wrong, and that validation made up for."""

    message: str
    code: str = "irregular-state"


class Sample(NamedTuple):
    """A few values on the host, by which a weight's bytes and scales are recognized later."""

    data: list[float]
    scales: list[float]
    offset: float | None = None  # of nested scales
    checksum: int | None = None  # of all the bytes, in a live layer


@dataclass
class Reading:
    """A validated weight, and what had to be made up for to get it."""

    weight: QuantizedWeight
    sample: Sample
    repairs: list[Repair] = field(default_factory=list)
    storage: torch.dtype = torch.uint8  # the dtype that the packed bytes are kept as


def spread(flat: torch.Tensor, count: int = _SAMPLE_SIZE) -> torch.Tensor:
    """A view of at most `count` evenly spaced elements."""
    return flat[:: spread_step(len(flat), count)][:count]


def spread_step(length: int, count: int = _SAMPLE_SIZE) -> int:
    return length // count | 1  # odd, so as not to stay in one column


def to_host(*parts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Small tensors as flat float32 on the CPU, for the price of one host sync."""
    joined = torch.cat([part.reshape(-1).float() for part in parts])
    return joined.cpu().split([part.numel() for part in parts])


def holds_integers(values: torch.Tensor, low: int, high: int) -> bool:
    """Whether `values` could be small integers that were cast to another dtype."""
    first = spread(values.reshape(-1)).float()
    if not torch.equal(first, first.round()):  # the usual answer, without a large temporary
        return False
    values = values.float()
    return torch.equal(values, values.round().clamp_(low, high))


def note_irregular(tensor: torch.Tensor, name: str, data: torch.Tensor) -> list[Repair]:
    """Kernels take scales and codebooks as contiguous float32 beside the weight's `data`."""
    repairs = []
    if tensor.is_floating_point() and tensor.dtype != torch.float32:
        repairs.append(Repair(f"{name} was {tensor.dtype}, not float32."))
    if tensor.dim() > 1 or not tensor.is_contiguous():
        repairs.append(Repair(f"{name} was not flat and contiguous."))
    if tensor.device != data.device:
        repairs.append(Repair(f"{name} was on {tensor.device} and the weight on {data.device}."))
    return repairs


def fault(code: str, field: str, expected: str, found: str) -> QuantStateError:
    """An error of the kind `code`. `naming` adds the layer."""
    return QuantStateError("", field, expected, found, REMEDIES[code], code)


def other_size(field: str, expected: str, found: str) -> QuantStateError:
    """For a weight that is valid in itself, in a layer of another shape."""
    remedy = (
        "If the layer is meant to differ from the checkpoint's, as a head with other labels is, "
        "load with safeq.load or name it in llm_int8_skip_modules. Gather the weight if it is a "
        "shard."
    )
    return QuantStateError("", field, expected, found, remedy, "wrong-size")


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Put the layer's name into state errors raised inside."""
    try:
        yield
    except QuantStateError as error:
        error.layer = layer
        error.args = (layer, *error.args[1:])
        raise


def show(value: Any) -> str:
    """A short description of anything that was found in a field."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def require_tensor(value: Any, field: str) -> torch.Tensor:
    """`value` as a plain tensor outside autograd, if it is a dense one that holds its values."""
    if not isinstance(value, torch.Tensor):
        code = "missing-state" if value is None else "invalid-state"
        raise fault(code, field, "a tensor", show(value))
    if value.is_meta:
        raise fault("on-meta", field, "values", "a tensor on the meta device")
    if value.layout != torch.strided or value.is_quantized or value.is_complex():
        raise fault("invalid-state", field, "a dense, real tensor", show(value))
    if value.numel() and not value.data_ptr():
        raise fault("wrong-size", field, "the whole tensor", "a shard, or freed storage")
    return value.data


def require_floats(value: Any, field: str, device: torch.device) -> torch.Tensor:
    """`value` as flat, contiguous float32 on `device`."""
    tensor = require_tensor(value, field)
    if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        raise fault("invalid-state", field, "floats", show(tensor))
    return tensor.to(device, torch.float32).reshape(-1).contiguous()
