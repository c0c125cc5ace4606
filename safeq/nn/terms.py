"""A merged adapter, as a layer keeps it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from safeq.adapter import Adapter


class Merged(NamedTuple):
    """A merged adapter: the weight W stands for `gain * (W + scaling * B @ A)`."""

    name: str
    A: torch.Tensor
    B: torch.Tensor
    scaling: float
    bias: torch.Tensor | None  # B's, not yet scaled
    gain: torch.Tensor | None  # DoRA's factor for each output

    def term(self) -> Adapter:
        return Adapter(self.A, self.B, self.scaling, bias=self.bias)

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Merged":
        name, A, B, scaling, bias, gain = self
        bias, gain = None if bias is None else fn(bias), None if gain is None else fn(gain)
        return Merged(name, fn(A), fn(B), scaling, bias, gain)

    def add_to(self, weight: torch.Tensor) -> None:
        """Apply the adapter to a dense float32 weight, in place."""
        # The in-place product is exempt from autocast.
        weight.addmm_(self.B.to(weight), self.A.to(weight), alpha=self.scaling)
        if self.gain is not None:
            weight.mul_(self.gain.to(weight)[:, None])
