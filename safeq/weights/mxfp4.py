"""MXFP4, as gpt-oss is published: E2M1 values, and a power of two for each block of 32.

It is a double-quantized weight with fixed tables. A scale's byte indexes the powers of two, the
offset is zero, and every second-level scale is one.
"""

from typing import Any

import torch
from torch import Tensor

from safeq.weights.bnb.checks import fault, require_tensor, show
from safeq.weights.format import SCHEMES, Format, QuantizedWeight, flat_shape
from safeq.weights.schemes import FourBit, swap_nibbles

BLOCKSIZE = 32
_NESTED_BLOCKSIZE = 256
_BIAS = 127
_LARGEST = 252  # 255 stands for NaN, and at 253 and 254 the value 6 overflows float32

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_POWERS = [2.0 ** (min(byte, _LARGEST) - _BIAS) for byte in range(256)]
_FIXED = torch.tensor(
    [*_MAGNITUDES, *(-value for value in _MAGNITUDES), *_POWERS, 0.0],
    dtype=torch.float32,
    device="cpu",
)


class Microscaled(FourBit):
    def describe(self, form: Format) -> str:
        return self.name

    def validate(self, weight: QuantizedWeight) -> None:
        form, tables = weight.format, weight.tables
        assert tables is not None
        usual = (form.blocksize, form.nested_blocksize) == (BLOCKSIZE, _NESTED_BLOCKSIZE)
        if not (usual and torch.equal(tables, _tables(len(weight.scales), tables.device))):
            expected = f"a power of two for each block of {BLOCKSIZE}"
            raise fault("invalid-state", "scales", expected, "other tables than MXFP4's")
        if (byte := int(weight.scales.max())) > _LARGEST:
            found = "NaN (the byte 255)" if byte == 255 else f"2^{byte - _BIAS}, which overflows"
            raise fault("bad-scales", "scales", "finite scales", found)


SCHEMES["mxfp4"] = Microscaled("MXFP4", _FIXED[:16].clone())


def read(blocks: Any, scales: Any) -> QuantizedWeight:
    """Validate and copy a checkpoint's tensors, of [..., outputs, inputs / 32, 16] and one less."""
    blocks, scales = require_tensor(blocks, "blocks"), require_tensor(scales, "scales")
    if blocks.dtype != torch.uint8 or scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        found = f"{show(blocks)} and {show(scales)}"
        raise fault("invalid-state", "blocks and scales", "uint8", found)
    if blocks.dim() < 3 or blocks.shape[-1] != BLOCKSIZE // 2 or not blocks.numel():
        raise fault("wrong-size", "blocks", "rows of blocks of 16 bytes", show(blocks))
    if scales.shape != blocks.shape[:-1]:
        expected = f"one for each block, {list(blocks.shape[:-1])}"
        raise fault("wrong-size", "scales", expected, show(scales))
    rows, count = flat_shape(scales.shape)
    form = Format("mxfp4", rows, count * BLOCKSIZE, torch.bfloat16, BLOCKSIZE, _NESTED_BLOCKSIZE)
    exponents = scales.view(torch.uint8).flatten().to(blocks.device, copy=True)
    tables = _tables(len(exponents), blocks.device)
    weight = QuantizedWeight(form, swap_nibbles(blocks.flatten()), exponents, tables)
    form.scheme.validate(weight)
    return weight


def write(weight: QuantizedWeight, experts: int) -> tuple[Tensor, Tensor]:
    """What `read` takes, for a stack of so many matrices."""
    weight.format.scheme.validate(weight)
    shape = experts, -1, weight.format.in_features // BLOCKSIZE
    return swap_nibbles(weight.data).view(*shape, BLOCKSIZE // 2), weight.scales.view(shape).clone()


def _tables(blocks: int, device: torch.device) -> Tensor:
    fixed = _FIXED.to(device)
    return torch.cat([fixed, fixed.new_ones(-(-blocks // _NESTED_BLOCKSIZE))])
