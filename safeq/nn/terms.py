"""Adapters as a layer holds them, and how several become the one that the operation takes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from safeq.adapter import Adapter

# A, B, scaling, dropout and B's bias. A plain tuple, since one is built on every call.
Term = tuple[torch.Tensor, torch.Tensor, float | torch.Tensor, float, torch.Tensor | None]


class Merged(NamedTuple):
    """A merged adapter: the weight W stands for `gain * (W + scaling * B @ A)`."""

    name: str
    A: torch.Tensor
    B: torch.Tensor
    scaling: float
    bias: torch.Tensor | None  # B's, not yet scaled
    gain: torch.Tensor | None  # DoRA's factor for each output

    def term(self) -> Term:
        return self.A, self.B, self.scaling, 0.0, self.bias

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


def with_biases(bias: torch.Tensor | None, terms: Sequence[Term]) -> torch.Tensor | None:
    """The layer's bias plus those of the adapters."""
    for _, _, scaling, _, extra in terms:
        if extra is not None:
            extra = extra.float() * scaling
            bias = extra if bias is None else bias + extra
    return bias


def combine(terms: Sequence[Term]) -> Adapter:
    """One adapter that equals the sum of `terms`, of which only a lone one may have dropout."""
    A, B, scaling, dropout, _ = terms[0]
    if len(terms) == 1 and isinstance(scaling, (float, int)):
        return Adapter(A, B, float(scaling), dropout)
    A = torch.cat([term[0] for term in terms])
    B = torch.cat([term[1] * term[2] for term in terms], dim=1)
    return Adapter(A, B, 1.0, dropout)
