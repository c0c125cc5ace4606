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
from safeq.weights.rounding import chunk_values, neighbours, rank_among

BLOCKSIZE = 64  # transformers offers no other
SAMPLE = 1 << 14  # values that are enough to judge a weight by
# Below this share an adapter counts as lost. Above it, the rest is not worth unbiased rounding,
# whose noise has twice the variance.
ENOUGH = 0.75
_ON_CODES = 0.2  # decoded values stay below this share, even in bfloat16
_CODES = 64
_NEAR_ZERO = {"nf4": 0.04, "fp4": 0.0026, "int8": 0.5 / 127}  # what rounds to zero

Matrices = Sequence[Tensor] | Tensor  # a weight's pieces in storage order, all of one shape


class Verdict(NamedTuple):
    decoded: bool  # whether the values come from a quantized weight
    kept: float = 1.0  # the share of an adapter in them that the nearest codes would keep
    whole_rows: bool = False  # whether it has moved every zero in the rows that it has changed

    @property
    def erased(self) -> bool:
        return self.kept < ENOUGH


UNCHANGED = Verdict(True)  # decoded, and nothing added


def judge(
    matrices: Matrices, kind: Kind, dtype: torch.dtype = torch.float32, blocksize: int = BLOCKSIZE
) -> Verdict:
    """What quantizing to `kind` would do to a weight, once it is cast to `dtype`.

    A sample decides. Only a decoded weight in which that finds few changes is read whole.
    """
    if matrices[0].is_meta:
        return Verdict(False)

    def floats(blocks: Tensor) -> Tensor:
        return blocks.detach().to(dtype).float()

    # On the host, many small steps need no sync.
    sample = floats(sample_blocks(matrices, kind, blocksize)).cpu()
    # The other 4-bit format has the same blocks and scales, so it maps codes to fixed codes.
    sources = [kind] if kind == "int8" else CODEBOOKS
    share, source = min((_share_between_codes(sample, source), source) for source in sources)
    if share >= ENOUGH:
        return Verdict(False)
    changed = _changed(sample, source)
    if int(_moved_zeros(sample, source).sum()) <= int((sample == 0).sum()) / 10:
        if share > _ON_CODES:  # another format's values, some of which lie near these codes
            return UNCHANGED
        found = []  # an adapter may still be on a few experts or rows
        for matrix in matrices:
            blocks = blocks_of(matrix, kind, blocksize)
            for part in blocks.split(max(chunk_values(blocks.device) // blocks.shape[1], 1)):
                found.append(_thinned(_changed(floats(part), source)).cpu())
        changed = _thinned(torch.cat(found))
    if not len(changed):
        return UNCHANGED
    if source == kind:
        kept = _share_between_codes(changed, source)
    else:
        kept = share_kept(nearest(changed, source), changed, kind)
    return Verdict(True, kept, whole_rows=not (changed == 0).any())


def _changed(blocks: Tensor, source: Kind) -> Tensor:
    return blocks[_moved_zeros(blocks, source).any(1)]


def _moved_zeros(blocks: Tensor, source: Kind) -> Tensor:
    """Rounding to 16 bits moves decoded values as far as an adapter does, but never a zero."""
    sizes = blocks.abs()
    return (sizes > 0) & (sizes < _NEAR_ZERO[source] * sizes.amax(1, keepdim=True))


def _thinned(blocks: Tensor) -> Tensor:
    return blocks[:: blocks.numel() // SAMPLE | 1].clone()


def sample_blocks(matrices: Matrices, kind: Kind, blocksize: int = BLOCKSIZE) -> Tensor:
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
    return rank_among(_units(blocks), (levels[1:] + levels[:-1]) / 2)


def _units(blocks: Tensor) -> Tensor:
    return (blocks / blocks.abs().amax(1, keepdim=True)).nan_to_num_()


def _share_between_codes(blocks: Tensor, kind: Kind) -> float:
    """How dense the values are midway between codes, against at the codes. 1 if that is unclear.

    Only values near a midpoint change their code, so this is also the share that rounding keeps.
    """
    units = _units(blocks)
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
