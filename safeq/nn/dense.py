"""A quantized layer and its adapters as one dense layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from safeq import ops
from safeq.adapter import with_biases
from safeq.nn.hooks import loaded
from safeq.nn.terms import Merged
from safeq.weights import QuantizedWeight, current_weight


def float32_weight(layer: Any, device: torch.device | None = None) -> torch.Tensor:
    """A new, unrounded [out_features, in_features] copy of a bitsandbytes layer's weight."""
    with loaded(layer):
        weight = current_weight(layer)
        if weight is None:
            return layer.weight.detach().to(device, torch.float32, copy=True)
    data, scales = weight.data.to(device), weight.scales.to(device)
    tables = None if weight.tables is None else weight.tables.to(device)
    return ops.decode(QuantizedWeight(weight.format, data, scales, tables), torch.float32)


@torch.no_grad()
def dense_layer(
    layer: Any, steps: Sequence[Merged], dtype: torch.dtype, device: torch.device
) -> nn.Module:
    """The layer that transformers quantized, with `steps` summed in float32 and rounded once."""
    with loaded(layer):
        weight = float32_weight(layer, device)
        bias = None if layer.bias is None else layer.bias.to(weight, copy=True)
    for step in steps:
        step.add_to(weight)
    bias = with_biases(bias, [step.map(lambda t: t.to(weight.device)).term() for step in steps])

    outputs, inputs = weight.shape
    weight = weight.to(dtype)
    dense: nn.Module
    with torch.device("meta"):
        if issubclass(getattr(layer, "source_cls", nn.Linear), Conv1D):
            dense, weight = Conv1D(outputs, inputs), weight.T.contiguous()
        else:
            dense = nn.Linear(inputs, outputs, bias=False)
    dense.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        dense.bias = nn.Parameter(bias.to(weight), requires_grad=False)
    return dense.train(layer.training)
