"""A LoRA adapter, in the one form that it has from a layer down to a kernel's launcher."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from safeq.backends.dropout import Mask


class Adapter(NamedTuple):
    """Adds `scaling * (dropout(x) @ A.T @ B.T + bias)` to a layer's output.

    `ops.linear` resolves the options before any kernel sees them: the bias joins the layer's, a
    tensor `scaling` goes into B, and `dropout` becomes a `mask`, with 1 / (1 - p) in `scaling`.
    """

    A: torch.Tensor  # [rank, in_features]
    B: torch.Tensor  # [out_features, rank]
    scaling: float
    dropout: float = 0.0
    bias: torch.Tensor | None = None  # B's
    mask: Mask | None = None
    magnitude: torch.Tensor | None = None  # DoRA's, which no kernel reads

    @staticmethod
    def saved(
        A: torch.Tensor, B: torch.Tensor, drawn: torch.Tensor | None, scaling: float, dropout: float
    ) -> "Adapter":
        """A resolved adapter, from the tensors and numbers that autograd keeps."""
        mask = None if drawn is None else Mask(drawn, dropout)
        return Adapter(A, B, scaling, dropout, None, mask)

    @property
    def headroom(self) -> float:
        """The power of two that `scaling * x @ A.T` is divided by while it is in float16.

        peft scales last, so inputs that it can take must not overflow here.
        """
        return (
            2.0 ** math.ceil(math.log2(abs(self.scaling))) if 1 < abs(self.scaling) < 2**64 else 1.0
        )


def with_biases(bias: torch.Tensor | None, adapters: Sequence[Adapter]) -> torch.Tensor | None:
    """The layer's bias plus those of the adapters."""
    for adapter in adapters:
        if adapter.bias is not None:
            extra = adapter.bias.float() * adapter.scaling
            bias = extra if bias is None else bias + extra
    return bias


def join(adapters: Sequence[Adapter]) -> Adapter:
    """One adapter that equals the sum of several, none of which has dropout."""
    A = torch.cat([adapter.A for adapter in adapters])
    B = torch.cat([adapter.B * adapter.scaling for adapter in adapters], dim=1)
    return Adapter(A, B, 1.0, bias=with_biases(None, adapters))
