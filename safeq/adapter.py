"""A LoRA adapter as the operations see it."""

from typing import NamedTuple

import torch


class Adapter(NamedTuple):
    """Adds `scaling * dropout(x) @ A.T @ B.T` to a layer's output."""

    A: torch.Tensor  # [rank, in_features]
    B: torch.Tensor  # [out_features, rank]
    scaling: float
    dropout: float = 0.0
