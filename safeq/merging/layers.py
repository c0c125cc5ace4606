"""One module and the adapters around it as a stock dense module.

The old tensors are never written to, so that a failed merge can be undone.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import bitsandbytes as bnb
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import has_offloaded_params
from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from safeq.merging.record import Record
from safeq.nn import merge_steps
from safeq.nn.dense import unmerged
from safeq.nn.dense_lora import merged_values
from safeq.nn.hooks import bring_in, share_hooks
from safeq.nn.merge_steps import base_of, is_adapter_layer
from safeq.nn.mixins import stock_class
from safeq.nn.terms import merged_bias
from safeq.private.accelerate import HOOK
from safeq.weights import keeps_floats

if TYPE_CHECKING:
    from safeq.merging.dtypes import Precision

BITSANDBYTES_LAYERS = (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)


@runtime_checkable
class Mergeable(Protocol):
    """What a quantized module other than bitsandbytes' linear layers needs in order to merge."""

    def dense_numel(self) -> int:
        """How many values its dense form has."""

    def to_dense(
        self,
        layers: Sequence[nn.Module],
        names: list[str] | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> nn.Module:
        """A new stock module with the adapters of the peft `layers` around it, outermost first.

        `names` defaults to each layer's active adapters. It changes nothing, and raises to refuse.
        """


def is_quantized(module: nn.Module) -> bool:
    return isinstance(module, BITSANDBYTES_LAYERS) or issubclass(type(module), Mergeable)


def stays_quantized(module: nn.Module) -> bool:
    """In a quantized merge. A bitsandbytes layer that keeps floats becomes a dense one."""
    floats = isinstance(module, BITSANDBYTES_LAYERS) and keeps_floats(module)
    return is_quantized(module) and not floats


def is_packed(parameter: object) -> bool:
    return isinstance(parameter, bnb.nn.Params4bit | bnb.nn.Int8Params)


def adapter_layers(layer: Any) -> list[Any]:
    """The peft layers around a module, outermost first."""
    return [layer, *adapter_layers(layer.base_layer)] if is_adapter_layer(layer) else []


def device_of(module: nn.Module) -> torch.device:
    """Where a module's dense form goes by default."""
    offloaded = has_offloaded_params(module)
    return torch.device("cpu") if offloaded else next(module.parameters()).device


@torch.no_grad()
def merged(
    layer: Any,
    names: list[str] | None,
    precision: "Precision",
    device: torch.device | None,
    path: str,
    record: Record,
) -> nn.Module:
    """What replaces an adapter layer or a bare quantized module."""
    base = base_of(layer)
    if not (is_quantized(base) or merge_steps.pending(layer, names) or unloads_itself(layer)):
        return layer.base_layer
    hooked, offloaded = HOOK in vars(base), has_offloaded_params(base)
    home = device_of(base)
    if isinstance(base, BITSANDBYTES_LAYERS):
        result = _from_bitsandbytes(layer, names, precision.dtype, device or home, record)
    elif is_quantized(base):
        result = base.to_dense(adapter_layers(layer), names, precision.dtype, device or home)
    else:
        if offloaded:
            bring_in(base, home)
        result = _from_dense(layer, names, precision, device, path)
    precision.cast(base_of(result), path, quantized=is_quantized(base))
    require_finite(base_of(result))
    if is_quantized(base):
        share_hooks(base, result.train(base.training))
    if hooked and device is None and HOOK not in vars(base_of(result)):
        add_hook_to_module(base_of(result), AlignDevicesHook(home, io_same_device=offloaded))
    return result


def require_finite(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if not (parameter.is_meta or is_packed(parameter) or is_finite(parameter)):
            raise ValueError(f"NaNs detected in the merged weights: {name} is not finite.")


def is_finite(tensor: torch.Tensor) -> bool:
    # Unlike `isfinite`, this needs no temporary of the tensor's size.
    return not tensor.numel() or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def unloads_itself(layer: nn.Module) -> bool:
    """Some of peft's layers have more to undo than their wrapping."""
    return hasattr(type(layer), "unload_and_optionally_merge_module")


def _from_bitsandbytes(
    layer: Any, names: list[str] | None, dtype: torch.dtype, device: torch.device, record: Record
) -> nn.Module:
    """The layer that transformers or diffusers quantized."""
    base = base_of(layer)
    total, bias = unmerged(base, device)
    total = total.plus(*merge_steps.pending_steps(layer, names))
    weight = total.dense(dtype)
    record.add(total, dtype)
    dense: nn.Module
    with torch.device("meta"):
        if issubclass(getattr(base, "source_cls", nn.Linear), Conv1D):
            dense, weight = Conv1D(base.out_features, base.in_features), weight.T.contiguous()
        else:
            dense = nn.Linear(base.in_features, base.out_features, bias=False)
    dense.requires_grad_(False)
    rebind(dense, weight=weight, bias=merged_bias(bias, total.steps))
    return dense


def rebind(module: nn.Module, **values: torch.Tensor | None) -> None:
    """Give the module new parameters, which leaves alone whatever shared the old ones."""
    for name, value in values.items():
        if value is not None:
            trains = getattr(getattr(module, name), "requires_grad", False)
            setattr(module, name, nn.Parameter(value, trains))


def _from_dense(
    layer: Any,
    names: list[str] | None,
    precision: "Precision",
    device: torch.device | None,
    path: str,
) -> nn.Module:
    """Merge into new parameters. What peft has to merge is float32, for `precision` to round."""
    base, pending = base_of(layer), merge_steps.pending(layer, names)

    def dtype_of(name: str) -> torch.dtype:
        old = getattr(base, name)  # a bias may be new
        return precision.dtype if old is None else precision.dtype_of(old, f"{path}.{name}")

    if merge_steps.can_copy(layer, pending):
        rebind(base, **merged_values(layer, pending, dtype_of, device))
        return layer.base_layer
    if all(stock_class(wrapper) is lora.ParamWrapper for wrapper in adapter_layers(layer)):
        for wrapper in adapter_layers(layer):
            own = merge_steps.pending(wrapper, names)
            rebind(base, **merged_values(wrapper, own, dtype_of, device))
        return base
    for module, name in merge_steps.written_by(layer):
        old = module.get_parameter(name)
        module._parameters[name] = nn.Parameter(old.to(torch.float32, copy=True), old.requires_grad)
    for module in layer.modules():
        if module is not base and has_offloaded_params(module):
            bring_in(module, device_of(base))
    if unloads_itself(layer):
        return layer.unload_and_optionally_merge_module(True, False, names)
    layer.merge(adapter_names=pending)
    return layer.base_layer
