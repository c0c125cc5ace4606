"""The dropout mask: one function of a seed and a position, the same on every backend.

Nothing stores the mask. The seed is a tensor drawn from torch's generator, so checkpointing
restores it and CUDA graphs do not freeze it.
"""

from typing import NamedTuple

import torch

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1


class Mask(NamedTuple):
    seed: torch.Tensor  # int32 [2]
    threshold: int  # positions whose signed hash is below it are dropped


def draw_seed(device: torch.device) -> torch.Tensor:
    return torch.randint(_INT32_MIN, _INT32_MAX, (2,), dtype=torch.int32, device=device)


def mask_of(seed: torch.Tensor, probability: float) -> Mask:
    return Mask(seed, min(_INT32_MIN + round(probability * 2**32), _INT32_MAX))


def _scramble(value: torch.Tensor) -> torch.Tensor:
    value.mul_(MULTIPLIERS[0])
    return value.bitwise_xor_((value >> 16).bitwise_and_(0xFFFF)).mul_(MULTIPLIERS[1])


def kept(mask: Mask, rows: int, columns: int) -> torch.Tensor:
    """[rows, columns], true where the input survives."""
    row_keys, column_keys = (
        _scramble(_scramble(torch.arange(count, dtype=torch.int32, device=seed.device)) ^ seed)
        for count, seed in zip((rows, columns), mask.seed, strict=True)
    )
    return _scramble(row_keys[:, None] ^ column_keys) >= mask.threshold
