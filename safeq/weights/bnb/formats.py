"""bitsandbytes' formats: their codebooks, and quantizing to the bits that bitsandbytes gives."""

import itertools
import math
import struct
from collections.abc import Iterable

import bitsandbytes as bnb
import torch
from torch import Tensor

from safeq.weights.format import SCHEMES, Format, Kind, QuantizedWeight, Shape
from safeq.weights.schemes import FourBit, Int8

STORAGES = (
    torch.uint8,
    torch.int8,
    torch.float16,
    torch.bfloat16,
    torch.float32,
)  # of packed bytes
BLOCKSIZES = tuple(32 << power for power in range(8))
NESTED_BLOCKSIZE = 256  # the only one that bitsandbytes has written
_CPU_PIECE = 1 << 20  # values quantized at once on a CPU, where each takes 17 bytes

_NF4_BITS = (
    "bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000"
    "3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000"
)
_FP4_MAGNITUDES = (1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_VALUES: dict[Kind, tuple[float, ...]] = {
    "nf4": struct.unpack(">16f", bytes.fromhex(_NF4_BITS)),
    "fp4": (0, *_FP4_MAGNITUDES, 0, *(-value for value in _FP4_MAGNITUDES)),
}
CODEBOOKS: dict[Kind, torch.Tensor] = {
    kind: torch.tensor(values, dtype=torch.float32, device="cpu")
    for kind, values in _VALUES.items()
}


def _quantize_4bit(
    kind: Kind, pieces: Iterable[Tensor], shape: Shape, double: bool, blocksize: int
) -> QuantizedWeight:
    """Only one piece is worked on at a time. The bits are those of the whole."""
    count, at = math.prod(shape), 0
    parts = (piece.flatten().split(_CPU_PIECE if piece.is_cpu else count) for piece in pieces)
    for part in itertools.chain.from_iterable(parts):
        packed, state = bnb.functional.quantize_4bit(
            part.contiguous(), blocksize=blocksize, quant_type=kind
        )
        if not at:
            data = packed.new_empty(-(-count // 2))
            scales = state.absmax.new_empty(-(-count // blocksize))
        data[at // 2 :][: packed.numel()] = packed.view(-1)
        scales[at // blocksize :][: len(state.absmax)] = state.absmax
        at += part.numel()
    tables = [state.code]
    if double:
        offset = scales.mean()
        scales, second = bnb.functional.quantize_blockwise(
            scales - offset, blocksize=NESTED_BLOCKSIZE
        )
        tables += [second.code, offset[None], second.absmax]
    form = Format(kind, *shape, part.dtype, blocksize, NESTED_BLOCKSIZE if double else 0)
    return QuantizedWeight(form, data, scales, torch.cat(tables))


def _quantize_int8(
    kind: Kind, pieces: Iterable[Tensor], shape: Shape, double: bool, blocksize: int
) -> QuantizedWeight:
    data, scales, _ = bnb.functional.int8_vectorwise_quant(torch.cat([p.half() for p in pieces]))
    return QuantizedWeight(Format(kind, *shape, torch.float32), data.view(-1), scales)


_INTEGERS = torch.arange(-127, 128, dtype=torch.float32, device="cpu") / 127

SCHEMES["nf4"] = FourBit("NF4", CODEBOOKS["nf4"], near_zero=0.04, quantize=_quantize_4bit)
SCHEMES["fp4"] = FourBit("FP4", CODEBOOKS["fp4"], near_zero=0.0026, quantize=_quantize_4bit)
SCHEMES["custom"] = FourBit("4-bit with a custom codebook")
SCHEMES["int8"] = Int8("int8", _INTEGERS, near_zero=0.5 / 127, quantize=_quantize_int8)
