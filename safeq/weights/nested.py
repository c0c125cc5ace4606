"""Double quantization: the scales of a 4-bit weight's blocks, from their 8-bit indices."""

from torch import Tensor

from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT


def second_level(tables: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of nested scales: their 256 values, their offset, and their own scales."""
    return (
        tables[SCALE_CODEBOOK_AT:SCALE_OFFSET_AT],
        tables[SCALE_OFFSET_AT],
        tables[SCALE_SCALES_AT:],
    )


def nested_scales(indices: Tensor, tables: Tensor, group: int, first: int) -> Tensor:
    """The float32 scales of the blocks from `first` on. Each `group` of them shares a scale."""
    codebook, offset, outer = second_level(tables)
    outer = outer[first // group : (first + len(indices) - 1) // group + 1].repeat_interleave(group)
    return codebook[indices.int()].mul_(outer[first % group :][: len(indices)]).add_(offset)
