"""Calling the layers that read one input, such as q, k and v, in one launch.

The modules themselves are not called. So where that would make a difference, these functions
compute nothing, and return the reason.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safeq import ops
from safeq.backends.adapter import join
from safeq.backends.launch import Activation
from safeq.nn.hooks import intercepted
from safeq.nn.linear import QuantizedLinear, parameter
from safeq.nn.lora import LoraLinear
from safeq.nn.records import Operands, is_due, recall, remember
from safeq.ops.linear import Layer
from safeq.private.accelerate import HOOK
from safeq.weights import compute_dtype, current_weight


def shared_outputs(layers: Sequence[nn.Module], x: Tensor) -> tuple[Tensor, ...] | str:
    """Each layer's output."""
    return _outputs(layers, x, None)


def gated_output(
    gate: nn.Module,
    up: nn.Module,
    x: Tensor,
    activation: Activation,
    combine: Callable[[Tensor, Tensor], Tensor],
) -> Tensor | str:
    """activation(gate(x)) * up(x), which `combine` computes unless the matmul's epilogue has."""
    # The epilogue's last bit may differ from `combine`'s. So only a decode step takes it, and a
    # sequence has the same values with and without gradients.
    is_one_token = x.ndim < 2 or x.shape[-2] == 1
    outputs = _outputs((gate, up), x, activation if is_one_token else None)
    if isinstance(outputs, str):
        return outputs
    return outputs[0] if len(outputs) == 1 else combine(*outputs)


def _outputs(
    modules: Sequence[nn.Module], x: Tensor, activation: Activation | None
) -> tuple[Tensor, ...] | str:
    first, compiling = modules[0], torch.compiler.is_compiling()
    base: Any = first._modules.get("base_layer", first)
    operands = (not compiling and recall(modules, base)) or _validated(modules, x, compiling)
    if isinstance(operands, str):
        return operands
    layers, dtype, matmul, move_to = operands
    x = x if move_to is None else x.to(move_to)
    return ops.shared_linear(x, layers, dtype, matmul, None, activation)


def _validated(modules: Sequence[nn.Module], x: Tensor, compiling: bool) -> Operands | str:
    if intercepted(*modules):
        return "a layer is hooked or offloaded"
    layers: list[Layer] = []
    bases: list[nn.Module] = []
    common, moves, joins = None, False, False
    for module in modules:
        base: Any = module
        adapters: Any = ()
        # A subclass may have a forward of its own.
        forward = type(module).forward
        if forward is LoraLinear.forward:
            adapters, base = base.fused_adapters(), base._modules["base_layer"]
            if type(adapters) is str:
                return adapters
        elif forward is not QuantizedLinear.forward:
            return f"a layer is a {type(module).__module__}.{type(module).__name__}"
        weight = base.traced() if compiling else current_weight(base)
        if weight is None or base.merged_terms:
            return "a layer is dense or merged"
        for adapter in adapters:
            if adapter.magnitude is not None:
                return "an adapter is a DoRA"
        form = weight.format
        own = compute_dtype(base, x), base.matmul, weight.data.device, form.kind, form[2:]
        if own != (common := common or own):
            return "the layers differ in format, compute dtype or device"
        moves = moves or HOOK in base.__dict__ or HOOK in module.__dict__
        joins = joins or len(adapters) > 1
        adapter = join(adapters) if len(adapters) > 1 else adapters[0] if adapters else None
        layers.append((weight, parameter(base, "bias"), adapter))
        bases.append(base)
    dtype, matmul, device, _, _ = own
    operands = Operands(layers, dtype, matmul, device if moves else None)
    if not (compiling or joins) and is_due(bases[0]):
        remember(modules, bases, operands)
    return operands
