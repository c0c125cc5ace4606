"""A merged adapter, as a layer keeps it. Whole-model pickles from 0.2.0 name it by this path."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from safeq.adapter import Adapter, with_biases


class Merged(NamedTuple):
    """A merged adapter: the weight W stands for `gain * (W + scaling * B @ A)`."""

    name: str
    A: torch.Tensor
    B: torch.Tensor
    scaling: float
    bias: torch.Tensor | None  # B's, not yet scaled
    gain: torch.Tensor | None  # DoRA's factor for each output
    # What peft's other methods add, which is no product: A and B then have rank 0. Only a `Sum`
    # reads it, so such a step never stays in a layer.
    change: torch.Tensor | None = None

    def term(self) -> Adapter:
        return Adapter(self.A, self.B, self.scaling, bias=self.bias)

    def map(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> "Merged":
        parts: list[Any] = [fn(part) if isinstance(part, torch.Tensor) else part for part in self]
        return Merged(*parts)


def merged_bias(bias: torch.Tensor | None, steps: Sequence[Merged]) -> torch.Tensor | None:
    """The layer's bias plus the adapters'. As in peft, a DoRA scales those before it."""
    added = None
    for step in steps:
        added = with_biases(added, [step.term()])
        if added is not None and step.gain is not None:
            added = added * step.gain.to(added)
    if bias is None or added is None:
        return added if bias is None else bias
    return bias + added.to(bias.device)
