"""The dropout mask of an adapter's input.

A hashed mask is one function of a seed and a position, which kernels compute again in the backward
pass. On a GPU without such kernels the hash would take longer than the matmul, so there the mask
is drawn whole and stored. Both come from torch's generator on the device, so checkpointing restores
them and CUDA graphs do not freeze them.
"""

from typing import Literal

import torch

from safeq.weights.rounding import scramble

MaskKind = Literal["hashed", "stored"]
_CPU_CHUNK = 2**17  # values hashed at once, so that the steps stay in the cache
_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1


class Mask:
    """Lives for one forward or backward pass. `drawn` is what `draw` returned."""

    def __init__(self, drawn: torch.Tensor, probability: float) -> None:
        self.drawn, self.probability = drawn, probability
        self.kind: MaskKind = "stored" if drawn.dtype == torch.bool else "hashed"
        self._factors: torch.Tensor | None = None

    @property
    def threshold(self) -> int:
        """Positions whose signed hash is below this are dropped."""
        return min(_INT32_MIN + round(self.probability * 2**32), _INT32_MAX)

    def factors(self, matrix: torch.Tensor) -> torch.Tensor:
        """Like the input matrix: 1 where it survives, else 0. Triton's kernels never store this."""
        if self.kind == "stored":
            return self.drawn.view(matrix.shape)
        if self._factors is None:
            row_keys, column_keys = (
                scramble(
                    scramble(torch.arange(count, dtype=torch.int32, device=seed.device)) ^ seed
                )
                for count, seed in zip(matrix.shape, self.drawn, strict=True)
            )
            height = max(_CPU_CHUNK // len(column_keys), 1) if matrix.is_cpu else len(row_keys)
            # Comparing in place and then casting is several times faster than a boolean mask.
            parts = [
                scramble(keys[:, None] ^ column_keys).ge_(self.threshold).to(matrix.dtype)
                for keys in row_keys.split(height)
            ]
            self._factors = parts[0] if len(parts) == 1 else torch.cat(parts)
        return self._factors.to(matrix.dtype)


def draw(x: torch.Tensor, probability: float, kind: MaskKind) -> torch.Tensor:
    """Two seeds, or whether each value of x survives."""
    if kind == "stored":
        # Not in place: selective checkpointing refuses a write to a tensor that it has saved.
        like = torch.empty((), dtype=torch.bool, device=x.device).expand(x.shape)
        return torch.bernoulli(like, 1 - probability)
    return torch.randint(_INT32_MIN, _INT32_MAX, (2,), dtype=torch.int32, device=x.device)
