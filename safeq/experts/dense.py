"""A layer of 4-bit experts and its adapters, as the dense module that transformers builds."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from safeq.merging.refusals import check_on_stacks
from safeq.nn import merge_steps
from safeq.nn.dense import unmerged
from safeq.nn.hooks import forward_replaced
from safeq.private.accelerate import HOOK, OLD_FORWARD

# safeq's attributes, and accelerate's.
_DROPPED = ("_stacks", "compute_dtype", "forward", OLD_FORWARD, HOOK)


@torch.no_grad()
def dense_experts(
    experts: Any,
    layers: Sequence[Any],
    names: list[str] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> nn.Module:
    """A new module, with the adapters summed in float32 and rounded once. Changes nothing."""
    experts.drop_liger()
    if forward_replaced(experts):
        raise TypeError("Its forward is replaced, and may expect packed stacks. Restore it first.")
    check_on_stacks(layers)
    dense = object.__new__(experts.stock_class)
    for key, value in vars(experts).items():
        if key not in _DROPPED:
            vars(dense)[key] = copy.copy(value) if isinstance(value, dict | set) else value
    for stack in experts.stacks():
        total, _ = unmerged(stack, device)
        for layer in layers:
            if layer.stack() is stack:
                total = total.plus(*merge_steps.pending_steps(layer, names))
        setattr(dense, stack.name, nn.Parameter(total.dense(dtype).view(stack.shape), False))
    return dense
