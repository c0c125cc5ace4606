"""One site of a merge as a stock dense module.

The old tensors are never written to, so that a failed merge can be undone.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import has_offloaded_params
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from safeq.experts import Experts
from safeq.merging import checks, sites
from safeq.merging.math import Tally
from safeq.merging.other_methods import merged_copy
from safeq.merging.placement import Precision
from safeq.merging.sites import device_of, is_quantized, unloads_itself
from safeq.nn.hooks import bring_in, forward_replaced, share_hooks
from safeq.nn.merged import merged_bias
from safeq.nn.swap import adapter_layers, base_of, stock_class
from safeq.private.accelerate import HOOK, OLD_FORWARD
from safeq.weights import LAYER_TYPES
from safeq.weights.rounding import narrow

# safeq's attributes, and accelerate's.
_DROPPED = ("_stacks", "compute_dtype", "forward", OLD_FORWARD, HOOK)


@torch.no_grad()
def merged(
    site: Any,
    names: list[str] | None,
    precision: Precision,
    device: torch.device | None,
    path: str,
    tally: Tally,
) -> nn.Module:
    """What replaces the site. Its adapters are summed in float32, and rounded once."""
    base = base_of(site)
    if not (is_quantized(base) or sites.pending(site, names) or unloads_itself(site)):
        return site.base_layer
    hooked, offloaded = HOOK in vars(base), has_offloaded_params(base)
    home = device_of(base)
    if isinstance(base, LAYER_TYPES):
        result = dense_linear(site, names, precision.dtype, device or home, tally)
    elif isinstance(base, Experts):
        result = dense_experts(site, names, precision.dtype, device or home)
    else:
        if offloaded:
            bring_in(base, home)
        result = _from_dense(site, names, precision, device, path)
    precision.cast(base_of(result), path, quantized=is_quantized(base))
    checks.require_finite(base_of(result))
    if is_quantized(base):
        share_hooks(base, result.train(base.training))
    if hooked and device is None and HOOK not in vars(base_of(result)):
        add_hook_to_module(base_of(result), AlignDevicesHook(home, io_same_device=offloaded))
    return result


@torch.no_grad()
def dense_experts(
    site: Any, names: list[str] | None, dtype: torch.dtype, device: torch.device
) -> nn.Module:
    """A site of 4-bit experts as the module that transformers builds."""
    experts = base_of(site)
    experts.drop_liger()
    if forward_replaced(experts):
        raise TypeError("Its forward is replaced, and may expect packed stacks. Restore it first.")
    dense = object.__new__(experts.stock_class)
    for key, value in vars(experts).items():
        if key not in _DROPPED:
            vars(dense)[key] = copy.copy(value) if isinstance(value, dict | set) else value
    for stack in experts.stacks():
        total, _ = sites.with_pending(site, stack, names, device)
        values = torch.empty(stack.shape, dtype=dtype, device=total.device)
        total.dense(dtype, values.mT if stack.flipped else values)
        setattr(dense, stack.name, nn.Parameter(values, False))
    return dense


def merged_values(
    layer: Any,
    names: list[str],
    dtype_of: Callable[[str], torch.dtype],
    device: torch.device | None = None,
) -> dict[str, Tensor]:
    """New tensors for the parameters of a dense layer that its LoRA adapters `names` change.

    Each is rounded once, stochastically, to the dtype that `dtype_of` gives for its name.
    """
    base = base_of(layer)
    if isinstance(layer, lora.ParamWrapper):
        name, values = layer.parameter_name, layer.get_param().data.to(device)
        total = sites.describe(values, base, values.shape).plus(*sites.copy_adapters(layer, names))
        return {name: total.dense(dtype_of(name))}
    if not sites.can_copy(layer, names):
        merged = merged_copy(layer, names).named_parameters(recurse=False)
        changed = {n: p.data for n, p in merged if not torch.equal(p, getattr(base, n).float())}
        return {name: narrow(value, dtype_of(name)) for name, value in changed.items()}
    # peft would round after each adapter, and leave a DoRA's factor off earlier biases.
    total, bias = sites.unmerged(base, device)
    bare = replace(total, base=layer.unmerged_value("weight")) if layer.merged else total
    total = total.plus(*sites.copy_adapters(layer, names, bare))
    values = {"weight": total.dense(dtype_of("weight"))}
    if any(term.bias is not None for term in total.terms):
        values["bias"] = narrow(merged_bias(bias, total.terms), dtype_of("bias"))  # type: ignore[arg-type]
    return values


def rebind(module: nn.Module, **values: torch.Tensor | None) -> None:
    """Give the module new parameters, which leaves alone whatever shared the old ones."""
    for name, value in values.items():
        if value is not None:
            trains = getattr(getattr(module, name), "requires_grad", False)
            setattr(module, name, nn.Parameter(value, trains))


def dense_linear(
    layer: Any, names: list[str] | None, dtype: torch.dtype, device: torch.device, tally: Tally
) -> nn.Module:
    """The layer that transformers or diffusers quantized."""
    base = base_of(layer)
    total, bias = sites.with_pending(layer, base, names, device)
    weight = total.dense(dtype)
    tally.add_requantized(total, dtype)
    dense: nn.Module
    with torch.device("meta"):
        if issubclass(getattr(base, "source_cls", nn.Linear), Conv1D):
            dense, weight = Conv1D(base.out_features, base.in_features), weight.T.contiguous()
        else:
            dense = nn.Linear(base.in_features, base.out_features, bias=False)
    dense.requires_grad_(False)
    rebind(dense, weight=weight, bias=merged_bias(bias, total.terms))
    return dense


def _from_dense(
    layer: Any,
    names: list[str] | None,
    precision: Precision,
    device: torch.device | None,
    path: str,
) -> nn.Module:
    """Merge into new parameters. What peft has to merge is float32, for `precision` to round."""
    base, pending = base_of(layer), sites.pending(layer, names)

    def dtype_of(name: str) -> torch.dtype:
        old = getattr(base, name)  # a bias may be new
        return precision.dtype if old is None else precision.dtype_of(old, f"{path}.{name}")

    if sites.can_copy(layer, pending):
        rebind(base, **merged_values(layer, pending, dtype_of, device))
        return layer.base_layer
    if all(stock_class(wrapper) is lora.ParamWrapper for wrapper in adapter_layers(layer)):
        for wrapper in adapter_layers(layer):
            own = sites.pending(wrapper, names)
            rebind(base, **merged_values(wrapper, own, dtype_of, device))
        return base
    for module, name in sites.written_by(layer):
        old = module.get_parameter(name)
        module._parameters[name] = nn.Parameter(old.to(torch.float32, copy=True), old.requires_grad)
    for module in layer.modules():
        if module is not base and has_offloaded_params(module):
            bring_in(module, device_of(base))
    if unloads_itself(layer):
        return layer.unload_and_optionally_merge_module(True, False, names)
    layer.merge(adapter_names=pending)
    return layer.base_layer
