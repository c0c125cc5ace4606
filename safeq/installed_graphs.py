"""Taking CUDA graphs off a model without importing them, which most programs never need."""

import sys

from torch import nn


def remove_graphs(model: nn.Module) -> None:
    """Harmless when the model has none, as it cannot before `safeq.graphs` has been imported."""
    if graphs := sys.modules.get("safeq.graphs"):
        graphs.remove(model)
