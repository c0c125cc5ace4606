"""The dropout mask: one function of a seed and a position, the same on every backend.

The backward pass computes the mask again. The seed is a tensor drawn from torch's generator, so
checkpointing restores it and CUDA graphs do not freeze it.
"""

import torch

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1


class Mask:
    """Lives for one forward or backward pass."""

    __slots__ = ("_factors", "seed", "threshold")

    def __init__(self, seed: torch.Tensor, probability: float) -> None:
        self.seed = seed
        # Positions whose signed hash is below this are dropped.
        self.threshold = min(_INT32_MIN + round(probability * 2**32), _INT32_MAX)
        self._factors: torch.Tensor | None = None

    def factors(self, matrix: torch.Tensor) -> torch.Tensor:
        """Like the input matrix: 1 where it survives, else 0. Triton's kernels never store this."""
        if self._factors is None:
            row_keys, column_keys = (
                _scramble(
                    _scramble(torch.arange(count, dtype=torch.int32, device=seed.device)) ^ seed
                )
                for count, seed in zip(matrix.shape, self.seed, strict=True)
            )
            hashes = _scramble(row_keys[:, None] ^ column_keys)
            # Comparing in place and then casting is several times faster than a boolean mask.
            self._factors = hashes.ge_(self.threshold).to(matrix.dtype)
        return self._factors.to(matrix.dtype)


def draw_seed(device: torch.device) -> torch.Tensor:
    return torch.randint(_INT32_MIN, _INT32_MAX, (2,), dtype=torch.int32, device=device)


def _scramble(value: torch.Tensor) -> torch.Tensor:
    value.mul_(MULTIPLIERS[0])
    return value.bitwise_xor_((value >> 16).bitwise_and_(0xFFFF)).mul_(MULTIPLIERS[1])
