"""A linear layer's weight as floats, for a merge or to stay dense."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from safeq import ops
from safeq.nn.hooks import loaded
from safeq.nn.merged import MergeTarget, map_weight
from safeq.nn.terms import Merged
from safeq.weights import current_weight
from safeq.weights.floats import keep_dense
from safeq.weights.live import LAYER_TYPES, plain_torch


@torch.no_grad()
def unmerged_floats(
    layer: Any, device: torch.device | None = None
) -> tuple[torch.Tensor, torch.Tensor | None, tuple[Merged, ...]]:
    """Copies of the [outputs, inputs] weight and the bias, and the merged adapters they lack."""
    with loaded(layer):
        packed = current_weight(layer) if isinstance(layer, LAYER_TYPES) else None
        steps: tuple[Merged, ...] = ()
        if isinstance(layer, MergeTarget):
            packed, steps = layer.unmerged_weight(packed), layer.merged_terms
            floats, bias = layer.unmerged_float("weight"), layer.unmerged_float("bias")
        else:
            floats, bias = layer.weight, layer.bias
        if packed is None:
            floats = floats.data.T if isinstance(layer, Conv1D) else floats.data
            weight = floats.to(device, torch.float32, copy=True)
        else:
            weight = ops.decode(map_weight(packed, lambda t: t.to(device)), torch.float32)
        return weight, None if bias is None else bias.to(weight, copy=True), steps


def decode_in_place(layer: Any, dtype: torch.dtype) -> None:
    """Give a quantized layer its decoded weight, which then stays dense."""
    with plain_torch():
        weight = current_weight(layer)
        assert weight is not None
        keep_dense(layer, ops.decode(weight, torch.float32).view(weight.shape).to(dtype))
    current_weight(layer)  # lets go of the packed bytes
