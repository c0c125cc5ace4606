"""A weight's format and tensors, and the sizes that the first asks of the second."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_SCALES_AT, Format
from safeq.weights.layouts import LAYOUTS, padded_shape


@dataclass(frozen=True, eq=False, slots=True)
class WeightView:
    """What the readers of layers and checkpoints find. `QuantizedWeight` is its public form."""

    format: Format
    data: torch.Tensor  # flat: uint8 with two weights a byte, or int8 in `format.layout`
    scales: torch.Tensor  # flat: float32 a block (a row for int8), or uint8 indices if nested
    # 4-bit only, float32: the 16 code values, then if nested the 256 scale values, the scales'
    # offset and the second-level scales.
    tables: torch.Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """Outputs by inputs."""
        return torch.Size((self.format.out_features, self.format.in_features))


def require_readable(view: WeightView) -> None:
    """Raise unless kernels, which trust the format, stay within the tensors. It reads no values."""
    form = view.format
    _require_known(form)
    if form.kind == "int8":
        size = math.prod(padded_shape(form.layout, form.out_features, form.in_features))
        _require_flat(view, "data", torch.int8, size)
        _require_flat(view, "scales", torch.float32, form.out_features)
        if view.tables is not None:
            raise ValueError("tables is given, but an int8 weight has none")
        return
    count = form.out_features * form.in_features
    blocks = -(-count // form.blocksize)
    nested = form.nested_blocksize
    _require_flat(view, "data", torch.uint8, (count + 1) // 2)
    _require_flat(view, "scales", torch.uint8 if nested else torch.float32, blocks)
    entries = SCALE_SCALES_AT + -(-blocks // nested) if nested else SCALE_CODEBOOK_AT
    _require_flat(view, "tables", torch.float32, entries)


def _require_known(form: Any) -> None:
    if not isinstance(form, Format):
        raise TypeError(f"format is a {type(form).__name__}, not a Format")
    if form.kind == "int8":
        known = form.layout in LAYOUTS and form.blocksize == form.nested_blocksize == 0
    else:
        known = (
            form.kind in ("nf4", "fp4", "custom")
            and form.layout == "row"
            and _is_blocksize(form.blocksize)
            and (form.nested_blocksize == 0 or _is_blocksize(form.nested_blocksize))
        )
    sizes = form.out_features, form.in_features
    floats = form.dtype in (torch.float16, torch.bfloat16, torch.float32)
    if not (known and floats and all(isinstance(size, int) and size > 0 for size in sizes)):
        raise ValueError(
            f"no kernel reads {form}: sizes must be positive, blocksizes powers of two from 32 "
            "(0 for int8), and dtype float16, bfloat16 or float32"
        )


def _is_blocksize(size: Any) -> bool:
    return isinstance(size, int) and size >= 32 and size.bit_count() == 1


def _require_flat(view: WeightView, name: str, dtype: torch.dtype, length: int) -> None:
    tensor, needs = getattr(view, name), f"a {list(view.shape)} weight in {view.format.describe()}"
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but {needs} needs a tensor")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but {needs} needs {dtype}")
    if tensor.shape != (length,):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but {needs} needs [{length}]")
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise ValueError(f"{name} is not contiguous")
    if tensor.device != view.data.device:
        raise ValueError(f"{name} is on {tensor.device}, but data is on {view.data.device}")
    if tensor.requires_grad:
        raise ValueError(f"{name} requires a gradient, which a quantized weight never gets")
