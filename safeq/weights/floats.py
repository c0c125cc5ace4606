"""Float weights that stay dense inside a bitsandbytes layer.

transformers leaves them there when its skip list misses a tied or a newly initialized head.
Quantizing one would ruin the embedding that shares it, or freeze the head at random values.
"""

from collections import defaultdict
from typing import Any

import bitsandbytes as bnb
import torch
from torch import nn

from safeq.weights.live import has_fp16_weights, is_writable

_STATE = ("quant_state", "bnb_quantized", "module", "CB", "SCB")  # on bitsandbytes' parameters


def sharers(model: nn.Module) -> dict[nn.Module, dict[str, nn.Module]]:
    """For each module whose `weight` other modules hold too: those modules, by name."""
    holders = defaultdict(list)
    for name, module in model.named_modules():
        for role, parameter in module._parameters.items():
            if parameter is not None and not nn.parameter.is_lazy(parameter):
                holders[_memory(parameter)].append((role, name, module))
    return {
        module: others
        for group in holders.values()
        for role, _, module in group
        if role == "weight" and (others := {n: m for _, n, m in group if m is not module})
    }


def _memory(parameter: torch.Tensor) -> Any:
    address = parameter.data_ptr()  # 0 on the meta device, and for shards
    return (parameter.device, address) if address else id(parameter)


def keep_dense(layer: Any, decoded: torch.Tensor | None = None) -> None:
    """Make the weight an ordinary parameter, which no move to a device quantizes.

    It keeps its identity and its floats, unless `decoded` ones are given for quantized data.
    """
    if has_fp16_weights(layer) or not is_writable(layer):
        return
    settings = vars(layer.weight)
    if decoded is not None:
        layer._parameters["weight"] = nn.Parameter(decoded, requires_grad=False)
    elif isinstance(layer.weight, bnb.nn.Params4bit | bnb.nn.Int8Params):
        layer.weight.__class__ = nn.Parameter  # type: ignore[assignment]
        for name in _STATE:
            settings.pop(name, None)
    if isinstance(layer, bnb.nn.Linear8bitLt):
        layer.state.reset_grads()
        return
    layer.quant_state = None
    # peft reads these two when it wraps a 4-bit layer.
    layer.weight.quant_type = settings.get("quant_type", "nf4")
    layer.weight.compress_statistics = settings.get("compress_statistics", False)
