"""What a CUDA graph of a patched layer would bake in."""

from collections.abc import Hashable
from typing import Any

import torch

from safeq.adapter import Adapter
from safeq.nn.base import QuantizedLinear, parameter
from safeq.nn.lora import LoraLinear
from safeq.weights import current_weight


def replay_key(layer: LoraLinear | QuantizedLinear) -> tuple[Hashable, ...] | str:
    """A value that changes whenever a graph of `layer` goes stale, or why none can be captured.

    It covers the layer's children, but not hooks on the layer itself.
    """
    base: Any = layer
    adapters: list[Adapter] | str = []
    if isinstance(layer, LoraLinear):
        base, adapters = layer._modules["base_layer"], layer.fused_adapters()
    if isinstance(adapters, str):
        return adapters
    weight = current_weight(base)
    if weight is None:
        return "its weight is a trainable float (has_fp16_weights)"
    # The view is compared by identity, and keeps the addresses in it from being reused.
    key: list[Hashable] = [weight, getattr(base, "compute_dtype", None), base.matmul]
    if base.merged_terms:
        key.append(base.unmerged_weight(weight))
    for values in ((parameter(base, "bias"),), *adapters, *base.merged_terms):
        for value in values:
            if isinstance(value, torch.Tensor) and value.is_cpu and not value.ndim:
                value = value.item()  # a CPU scalar reaches a CUDA kernel by value
            elif isinstance(value, torch.Tensor):
                value = (value.data_ptr(), value.shape, value.dtype, value.requires_grad)
            key.append(value)
    return tuple(key)
