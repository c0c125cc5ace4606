"""The values that a format can hold, and whether dense weights lie just beside them.

A dense merge is a decoded base plus a small adapter. Rounding it to the nearest codes gives the
base back. The values show this themselves: they crowd around the codes, where those of any other
checkpoint fill the gaps evenly.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safeq.weights.format import Kind
from safeq.weights.nibbles import CODEBOOKS
from safeq.weights.rounding import neighbours, rank_among

BLOCKSIZE = 64  # transformers offers no other
SAMPLE = 1 << 14  # values that are enough to judge a weight by
# Below this share an adapter counts as lost. Above it, the rest is not worth unbiased rounding,
# whose noise has twice the variance.
ENOUGH = 0.75
_CODES = 64
_NEAR_ZERO = {"nf4": 0.04, "fp4": 0.0026, "int8": 0.5 / 127}  # what rounds to zero


class Verdict(NamedTuple):
    decoded: bool  # whether the values come from a quantized weight
    kept: float = 1.0  # the share of an adapter in them that the nearest codes would keep

    @property
    def erased(self) -> bool:
        return self.kept < ENOUGH


UNCHANGED = Verdict(True)  # decoded, and nothing added


def judge(blocks: Tensor, kind: Kind) -> Verdict:
    """What quantizing to `kind` would do to a weight, from a float32 sample of its blocks."""
    scales = blocks.abs().amax(1, keepdim=True)
    units = (blocks / scales).nan_to_num_()
    # The other 4-bit format has the same blocks and scales, so it maps codes to fixed codes.
    for source in [kind] if kind == "int8" else CODEBOOKS:
        kept = _share_between_codes(units, source)
        if kept >= ENOUGH:
            continue
        # Rounding to 16 bits moves decoded values as far as an adapter does, but never a zero.
        zeros = int((units == 0).sum())
        if int((units.abs() < _NEAR_ZERO[source]).sum()) - zeros <= zeros / 10:
            return UNCHANGED
        if source != kind:
            kept = share_kept(nearest(blocks, source), blocks, kind)
        return Verdict(True, kept)
    return Verdict(False)


def sample_blocks(
    matrices: Sequence[Tensor] | Tensor, kind: Kind, blocksize: int = BLOCKSIZE
) -> Tensor:
    """Evenly spread blocks of a weight, however it is cut into `matrices` of whole blocks."""
    step, seen, picked = len(matrices) * matrices[0].numel() // SAMPLE | 1, 0, []
    for matrix in matrices:
        blocks = blocks_of(matrix, kind, blocksize)
        picked.append(blocks[-seen % step :: step])
        seen += len(blocks)
    return torch.cat(picked)


def blocks_of(values: Tensor, kind: Kind, blocksize: int = BLOCKSIZE) -> Tensor:
    """The values of a matrix that would share a scale, as rows."""
    if kind == "int8":
        return values
    flat = values.reshape(-1)
    return flat[: len(flat) // blocksize * blocksize].view(-1, blocksize)


def share_kept(before: Tensor, after: Tensor, kind: Kind) -> float:
    """How much of the change between two sets of blocks is left once both are quantized."""
    change, moved = after - before, nearest(after, kind) - nearest(before, kind)
    return float((moved * change).sum() / change.square().sum())


def nearest(blocks: Tensor, kind: Kind) -> Tensor:
    """What bitsandbytes' quantization makes of float32 blocks."""
    levels = _levels(kind).to(blocks.device)
    return levels[_codes(blocks, kind)] * blocks.abs().amax(1, keepdim=True)


def leading_codes(values: Tensor, kind: Kind) -> bytes:
    """The codes that a weight's first values round to. They identify it under any name."""
    return bytes(_codes(blocks_of(values, kind)[:1].float(), kind).flatten()[:_CODES].tolist())


def _codes(blocks: Tensor, kind: Kind) -> Tensor:
    """Indices into the sorted levels."""
    levels = _levels(kind).to(blocks.device)
    units = (blocks / blocks.abs().amax(1, keepdim=True)).nan_to_num_()
    return rank_among(units, (levels[1:] + levels[:-1]) / 2)


def _share_between_codes(units: Tensor, kind: Kind) -> float:
    """How dense the values are midway between codes, against at the codes. 1 if that is unclear.

    Only values near a midpoint change their code, so this is also the share that rounding keeps.
    """
    _, position = neighbours(units.flatten(), _levels(kind).to(units.device))
    # Any block has a value at ±1, and one with an outlier has all others near 0.
    size = units.flatten().abs()
    telling = (size < 1) & (size > _NEAR_ZERO["int8" if kind == "int8" else "nf4"])
    distance = (position - 0.5).abs_()
    between, beside = (
        torch.stack([telling & (distance < 0.1), telling & (distance > 0.4)]).sum(1).tolist()
    )
    return between / beside if beside - between > 6 * (beside + between) ** 0.5 else 1.0


@functools.cache
def _levels(kind: Kind) -> Tensor:
    with torch.inference_mode(False):
        if kind == "int8":
            return torch.arange(-127, 128, dtype=torch.float32, device="cpu") / 127
        return CODEBOOKS[kind].unique()
