"""A layer of 4-bit experts and its adapters, as the dense module that transformers builds."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safeq import ops
from safeq.adapter import Adapter
from safeq.experts.stack import Stack
from safeq.nn.hooks import forward_replaced
from safeq.weights import current_weight


def adapters_of(layers: Sequence[Any], names: list[str] | None) -> dict[str, list[Adapter]]:
    """What merging the peft `layers` adds to each stack. None names the active adapters."""
    found: dict[str, list[Adapter]] = {}
    for layer in layers:
        if not hasattr(layer, "factors"):
            raise TypeError(
                f"safeq.merge takes adapters on the experts' stacks, not a {type(layer).__name__} "
                f"on {getattr(layer, 'parameter_name', 'the whole layer')}."
            )
        wanted = layer.active_adapters if names is None else names
        found.setdefault(layer.parameter_name, []).extend(layer.factors(wanted))
    return found


def add_adapters(stack: Stack, adapters: Sequence[Adapter], rows: slice, values: Tensor) -> None:
    """Add the adapters to `values`, the decoded float32 `rows` of the stack, expert by expert."""
    count, height, _ = stack.shape
    for expert in range(rows.start // height, -(-rows.stop // height)):
        first = expert * height
        start, stop = max(rows.start, first), min(rows.stop, first + height)
        for adapter in adapters:
            A = adapter.A.unflatten(0, (count, -1))[expert].to(values)
            B = adapter.B.unflatten(1, (-1, count))[..., expert].to(values)
            left, right = (A.T, B.T) if stack.owner.is_transposed else (B, A)
            part = values[start - rows.start : stop - rows.start]
            # The in-place product is exempt from autocast.
            part.addmm_(left[start - first : stop - first], right, alpha=adapter.scaling)


@torch.no_grad()
def dense_experts(
    experts: Any,
    layers: Sequence[nn.Module],
    names: list[str] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> nn.Module:
    """A new module, with the adapters summed in float32 and rounded once. Changes nothing."""
    experts.drop_liger()
    if forward_replaced(experts):
        raise TypeError("Cannot merge experts whose forward is replaced: it expects packed stacks.")
    adapters = adapters_of(layers, names)
    dense = object.__new__(experts.stock_class)
    own = ("_stacks", "compute_dtype", "forward", "_old_forward", "_hf_hook")
    for key, value in vars(experts).items():
        if key not in own:
            vars(dense)[key] = copy.copy(value) if isinstance(value, dict | set) else value
    for stack in experts.stacks():
        weight = current_weight(stack)
        assert weight is not None
        values = ops.decode(weight, torch.float32)
        add_adapters(stack, adapters.get(stack.name, ()), slice(0, len(values)), values)
        values = values.view(stack.shape).to(device, dtype)
        setattr(dense, stack.name, nn.Parameter(values, requires_grad=False))
    return dense
