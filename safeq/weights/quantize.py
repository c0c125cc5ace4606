"""Quantizing dense weights without erasing an adapter that was merged into them.

A dense merge is a dequantized base plus a small adapter. Rounding it to the nearest codes gives the
base back. The values show this themselves: they crowd around the codes, where those of any other
checkpoint fill the gaps evenly. Such a weight gets stochastic rounding.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safeq.weights.format import BLOCKSIZE, SCHEMES, Kind, QuantizedWeight, checksum, flat_shape
from safeq.weights.rounding import chunk_values, neighbours, rank_among, requantize

SAMPLE = 1 << 14  # values that are enough to judge a weight by
# Below this share an adapter counts as lost. Above it, the rest is not worth stochastic rounding,
# whose noise has twice the variance.
ENOUGH = 0.75
_ON_CODES = 0.2  # dequantized values stay below this share, even in bfloat16
_CODES = 64
# MXFP4's and int4's values are whole steps, of which the largest of 32 has one of these numbers.
_STEPS, _GROUP = (5, 6, 7, 8, 12), 32
_ON_STEPS = 0.15  # further from the steps than this, the nearest codes keep an adapter

Matrices = Sequence[Tensor] | Tensor  # a weight's pieces in storage order, all of one shape


class GridFit(NamedTuple):
    dequantized: bool  # whether the values come from a quantized weight
    kept: float = 1.0  # the share of an adapter in them that the nearest codes would keep
    whole_rows: bool = False  # whether it has moved every zero in the rows that it has changed

    @property
    def erased(self) -> bool:
        return self.kept < ENOUGH


UNCHANGED = GridFit(True)  # dequantized, and nothing added


def quantize_dense(
    matrices: Matrices,
    shape: Sequence[int],
    kind: Kind,
    double: bool,
    dtype: torch.dtype | None = None,
) -> QuantizedWeight:
    """A weight or a stack from its pieces, which are of one shape and are first cast to `dtype`.

    The bits are bitsandbytes', unless those would erase an adapter that was merged into the values.
    """
    dtype = dtype or matrices[0].dtype
    return keeping_merge(quantize_nearest(matrices, shape, kind, double, dtype), matrices, dtype)


def quantize_nearest(
    matrices: Matrices, shape: Sequence[int], kind: Kind, double: bool, dtype: torch.dtype,
    blocksize: int = BLOCKSIZE,
) -> QuantizedWeight:  # fmt: skip
    """The same, always with the nearest codes."""
    quantize = SCHEMES[kind].quantize if kind in SCHEMES else None
    if quantize is None:
        kinds = ", ".join(name for name, scheme in SCHEMES.items() if scheme.quantize)
        raise ValueError(f"Cannot quantize to {kind!r}. Choose one of {kinds}.")
    return quantize(kind, (m.to(dtype) for m in matrices), flat_shape(shape), double, blocksize)


def keeping_merge(
    nearest: QuantizedWeight, matrices: Matrices, dtype: torch.dtype
) -> QuantizedWeight:
    """What bitsandbytes made of `matrices`, or stochastic rounding if that loses an adapter."""
    fit = grid_fit(matrices, nearest.format.kind, dtype, nearest.format.blocksize)
    if not fit.erased:
        return nearest

    def copy_rows(rows: slice, values: Tensor) -> None:
        height = len(matrices[0])
        for index in range(rows.start // height, -(-rows.stop // height)):
            first = index * height
            part = matrices[index][max(rows.start - first, 0) : rows.stop - first]
            part, place = part.to(dtype), values[max(first - rows.start, 0) :][: len(part)]
            if fit.whole_rows:  # a row that still has a zero needs no noise
                part = torch.where((part == 0).any(1, keepdim=True), place, part)
            place.copy_(part)

    # Devices break ties differently, so the bytes would give each of them other draws.
    seed = checksum(matrices[0][0].detach().to(dtype).float().contiguous().view(torch.uint8))
    return requantize(nearest, copy_rows, seed)


def would_be_erased(
    matrices: Matrices, kind: Kind, dtype: torch.dtype, blocksize: int = BLOCKSIZE
) -> bool:
    """Whether the values, cast to `dtype`, hold an adapter that their nearest codes would not."""
    return grid_fit(matrices, kind, dtype, blocksize).erased


def grid_fit(
    matrices: Matrices, kind: Kind, dtype: torch.dtype = torch.float32, blocksize: int = BLOCKSIZE
) -> GridFit:
    """What quantizing to `kind` would do to a weight, once it is cast to `dtype`.

    A sample decides. Only a dequantized weight in which that finds few changes is read whole.
    """
    if matrices[0].is_meta:
        return GridFit(False)
    fit = _fit_to_codes(matrices, kind, dtype, blocksize)
    return fit if fit.erased else _fit_to_steps(matrices, dtype) or fit


def _fit_to_steps(matrices: Matrices, dtype: torch.dtype) -> GridFit | None:
    """The fit of a weak merge into MXFP4 or int4, of which the nearest codes keep too little."""
    chosen = [matrices[at].detach() for at in range(0, len(matrices), -(-len(matrices) // 8))]
    step = max(SAMPLE // _GROUP // len(chosen), 1)
    for views in chosen, [matrix.mT for matrix in chosen]:  # gpt-oss's blocks run down the columns
        groups = torch.cat([view[:: len(view) // step | 1, :_GROUP] for view in views])
        sizes = _units(groups.to(dtype).float().cpu()).abs_()
        # Values near zero lie near a step of any size, so only a group's larger ones tell.
        telling = (sizes > 0.1) & (sizes < 1)
        moved_zeros = (sizes > 0) & (sizes < 0.004)  # below FP4's smallest value
        usable = (telling.sum(1) >= _GROUP // 2) & moved_zeros.any(1)
        if usable.sum() < 8:
            continue
        steps = sizes[usable] * sizes.new_tensor(_STEPS)[:, None, None]
        distances = ((steps - steps.round()).abs_() * telling[usable]).sum(2).amin(0)
        if (share := float(4 * distances.sum() / telling[usable].sum())) < _ON_STEPS:
            return GridFit(True, share)
    return None


def _fit_to_codes(matrices: Matrices, kind: Kind, dtype: torch.dtype, blocksize: int) -> GridFit:
    def floats(blocks: Tensor) -> Tensor:
        return blocks.detach().to(dtype).float()

    # On the host, many small steps need no sync.
    sample = floats(sample_blocks(matrices, kind, blocksize)).cpu()
    share, source = min(
        (_share_between_codes(sample, source), source) for source in _relatives(kind)
    )
    if share >= ENOUGH:
        return GridFit(False)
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
    return GridFit(True, kept, whole_rows=not (changed == 0).any())


def _relatives(kind: Kind) -> list[Kind]:
    """The kinds with the same blocks and scales, between which codes map to fixed codes."""
    return [k for k, scheme in SCHEMES.items() if scheme.quantize is SCHEMES[kind].quantize]


def _changed(blocks: Tensor, source: Kind) -> Tensor:
    return blocks[_moved_zeros(blocks, source).any(1)]


def _moved_zeros(blocks: Tensor, source: Kind) -> Tensor:
    """Rounding to 16 bits moves dequantized values as far as an adapter does, but never a zero."""
    sizes = blocks.abs()
    return (sizes > 0) & (sizes < SCHEMES[source].near_zero * sizes.amax(1, keepdim=True))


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
    return SCHEMES[kind].blocks_of(values, blocksize)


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
    telling = (size < 1) & (size > max(SCHEMES[k].near_zero for k in _relatives(kind)))
    distance = (position - 0.5).abs_()
    between, beside = (
        torch.stack([telling & (distance < 0.1), telling & (distance > 0.4)]).sum(1).tolist()
    )
    return between / beside if beside - between > 6 * (beside + between) ** 0.5 else 1.0


@functools.cache
def _levels(kind: Kind) -> Tensor:
    codebook = SCHEMES[kind].codebook
    assert codebook is not None
    with torch.inference_mode(False):
        return codebook.unique()
