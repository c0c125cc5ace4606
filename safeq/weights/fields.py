"""A weight's state as it was found, in a layer or a checkpoint, and what validation makes of it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from safeq.weights.view import WeightView

Shape = tuple[int, int]

_SAMPLE_SIZE = 64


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
    # What the layer says, which settles some contradictions.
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

    weight: WeightView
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
