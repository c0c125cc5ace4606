"""A linear layer's weight as floats, for a merge or to stay dense."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from safeq import ops
from safeq.nn.hooks import loaded
from safeq.nn.merged import MergeTarget, map_weight
from safeq.nn.sums import Sum
from safeq.weights import LAYER_TYPES, current_weight
from safeq.weights.bnb.layers import plain_torch
from safeq.weights.bnb.tracking import final_weight
from safeq.weights.bnb.write import keep_dense


@torch.no_grad()
def unmerged(layer: Any, device: torch.device | None = None) -> tuple[Sum, torch.Tensor | None]:
    """The layer's weight with the adapters that it has merged, and a float32 bias without them."""
    with loaded(layer):
        packed = final_weight(layer) if isinstance(layer, LAYER_TYPES) else None
        if isinstance(layer, MergeTarget):
            packed = layer.unmerged_weight(packed)
            floats, bias = layer.unmerged_float("weight"), layer.unmerged_float("bias")
        else:
            floats, bias = layer.weight, getattr(layer, "bias", None)
        weight = map_weight(packed, lambda t: t.to(device)) if packed else floats.data.to(device)
        if isinstance(layer, MergeTarget):
            total = layer.sum_of(weight, layer.merged_terms)
        else:
            total = Sum(weight, transposed=isinstance(layer, Conv1D | torch.nn.Embedding))
        return total, None if bias is None else bias.to(total.device, torch.float32, copy=True)


def dequantize_in_place(layer: Any, dtype: torch.dtype) -> None:
    """Give a quantized layer its decoded weight, which then stays dense."""
    with plain_torch():
        weight = current_weight(layer)
        assert weight is not None
        keep_dense(layer, ops.dequantize(weight, torch.float32).view(weight.shape).to(dtype))
    current_weight(layer)  # lets go of the packed bytes
