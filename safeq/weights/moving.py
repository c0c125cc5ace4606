"""Moving a quantized weight and all of its state, with no byte changed."""

from collections.abc import Callable
from typing import Any

import torch

from safeq.private.torch import is_sharded
from safeq.weights.stock import relink, set_data

Conversion = Callable[[torch.Tensor], torch.Tensor]


def carry(tensor: torch.Tensor, convert: Conversion) -> torch.Tensor:
    """Do what `convert` does to a tensor's place (device, shared memory), but not to its dtype."""
    with torch.no_grad():
        probe = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        if probe.dtype == tensor.dtype and (tensor.is_meta or probe.device == tensor.device):
            return convert(tensor)
        return tensor.to(probe.device)


def move_state(layer: Any, convert: Conversion) -> None:
    """Carry the layer's scales and tables and, unless FSDP owns it, its packed weight."""
    weight = layer._parameters.get("weight")
    if weight is not None and not is_sharded(layer):
        weight = set_data(layer, carry(weight.data, convert))
    states = [getattr(weight, "quant_state", None), layer.__dict__.get("quant_state")]
    holders = [weight, layer.__dict__.get("state"), *states]
    holders += [getattr(state, "state2", None) for state in states]
    for holder in {id(holder): holder for holder in holders}.values():
        attributes = getattr(holder, "__dict__", {})
        for name in ("SCB", "CxB", "absmax", "code", "offset"):
            if isinstance(attributes.get(name), torch.Tensor):
                attributes[name] = carry(attributes[name], convert)
    if not is_sharded(layer):
        relink(layer)
