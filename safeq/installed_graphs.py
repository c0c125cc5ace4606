"""Taking CUDA graphs off a model without importing them, which most programs never need."""

import sys

from torch import nn

from safeq import memory


def remove_graphs(model: nn.Module) -> None:
    """Harmless when the model has none, as it cannot before `safeq.graphs` has been imported."""
    if graphs := sys.modules.get("safeq.graphs"):
        graphs.remove(model)


def remove_stand_ins(model: nn.Module) -> None:
    """Take off all that `graphs` and `memory` have put on the model."""
    remove_graphs(model)
    memory.remove(model)
