"""Symmetric int4, as compressed-tensors packs it: integers from -8 to 7, and a scale for a group.

The scales are widened to float32. `Format.dtype` is the dtype that they are saved in.
"""

from typing import Any

import torch
from torch import Tensor

from safeq.weights.bnb.checks import fault, require_tensor, show
from safeq.weights.bnb.formats import BLOCKSIZES
from safeq.weights.format import DTYPES, SCHEMES, Format, QuantizedWeight
from safeq.weights.rounding import happens, is_finite
from safeq.weights.schemes import FourBit, cut_or_magnified, swap_nibbles

_LEAST, _MOST = -8, 7  # a nibble holds its integer plus 8
_PER_WORD = 8
_CODEBOOK = torch.arange(_LEAST, _MOST + 1, dtype=torch.float32, device="cpu")


class Symmetric(FourBit):
    def describe(self, form: Format) -> str:
        return f"{self.name}, groups of {form.blocksize}"

    def rescale(
        self, form: Format, values: Tensor, old: Tensor, tables: Tensor, first: int, seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The integers reach further down than up, and a scale must fit its saved dtype."""
        signs = torch.where(old < 0, -1.0, 1.0)  # some quantizers let -8 stand for the largest
        least, most = values.mul_(signs[:, None]).aminmax(dim=1)
        needed = torch.maximum(least / _LEAST, most / _MOST).maximum(old.abs())
        low = needed.to(form.dtype)
        low = torch.where(low > needed, low.nextafter(torch.zeros_like(low)), low)
        low, high = low.float(), low.nextafter(torch.full_like(low, torch.inf)).float()
        odds = (needed - low) / (high - low)
        higher = happens(odds[:, None], first, seed)[:, 0]
        values = cut_or_magnified(values, low * _LEAST, low * _MOST, odds * higher)
        new = torch.where(higher.bool(), high, low).mul_(signs)
        return new, new, values.mul_(signs[:, None])


SCHEMES["int4"] = Symmetric("int4", _CODEBOOK)


def read(packed: Any, scales: Any, shape: Any) -> QuantizedWeight:
    """Validate and copy a checkpoint's `weight_packed`, `weight_scale` and `weight_shape`."""
    packed, scales = require_tensor(packed, "weight_packed"), require_tensor(scales, "weight_scale")
    if packed.dtype != torch.int32 or packed.dim() != 2 or not packed.numel():
        raise fault("invalid-state", "weight_packed", "a matrix of int32", show(packed))
    rows, columns = len(packed), packed.shape[1] * _PER_WORD
    if scales.dtype not in DTYPES:
        raise fault("invalid-state", "weight_scale", "16-bit or 32-bit floats", show(scales))
    sizes = (size for size in BLOCKSIZES if scales.shape == (rows, columns / size))
    if (group := next(sizes, None)) is None:
        expected = f"{rows} rows of whole groups of 32, 64, 128 or more of {columns} inputs"
        raise fault("wrong-size", "weight_scale", expected, show(scales))
    shape = require_tensor(shape, "weight_shape")
    if (stated := shape.tolist() if shape.numel() == 2 else show(shape)) != [rows, columns]:
        expected = f"that of weight_packed's values, {[rows, columns]}"
        raise fault("wrong-size", "weight_shape", expected, str(stated))
    if not is_finite(scales):
        raise fault("bad-scales", "weight_scale", "finite scales", "NaN or infinity")
    return QuantizedWeight(
        Format("int4", rows, columns, scales.dtype, group),
        swap_nibbles(packed.flatten().view(torch.uint8)),
        scales.flatten().to(packed.device, torch.float32, copy=True),
        _CODEBOOK.to(packed.device, copy=True),
    )


def write(weight: QuantizedWeight) -> tuple[Tensor, Tensor, Tensor]:
    """What `read` takes."""
    form = weight.format
    packed = swap_nibbles(weight.data).view(torch.int32).view(form.out_features, -1)
    scales = weight.scales.view(form.out_features, -1).to(form.dtype, copy=True)
    return packed, scales, torch.tensor(weight.shape, device="cpu")
