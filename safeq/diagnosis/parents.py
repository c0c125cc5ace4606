"""Parents that use a linear layer's `.weight` in place of calling the layer.

Once that weight is quantized they get its packed bytes, and no adapter on the layer takes part.
"""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from safeq.diagnosis.source import accesses, holds
from safeq.private.accelerate import OLD_FORWARD
from safeq.weights.floats import sharers

_METADATA = {"device", "shape", "size", "ndim", "dim", "numel", "requires_grad", "grad"}


class Read(NamedTuple):
    """One use of a layer's weight by a parent."""

    layer: nn.Module  # as the parent holds it, which may be inside an adapter layer
    reader: str  # the function's name
    values: bool  # False if only the dtype is taken
    always: bool  # False if only some calls reach it


def must_stay_dense(model: nn.Module) -> list[str]:
    """The linear layers that break if quantized: their weight is tied, or a parent reads it.

    It needs no values, so the model may be on the meta device.
    """
    dense = {read.layer for read in weight_reads(model)} | set(sharers(model))
    for module in model.modules():  # transformers ties weights only once it has loaded them
        for pair in vars(module).get("all_tied_weights_keys", {}).items():
            dense.update(_descend(module, key.split(".")[:-1]) for key in pair)
    return [
        name
        for name, module in model.named_modules()
        if module in dense and isinstance(module, nn.Linear | Conv1D)
    ]


def bypassed_lora(model: nn.Module) -> dict[str, Read]:
    """The linear LoRA layers whose parent always takes the weight without the adapter, by name."""
    reads: dict[Any, Read] = {r.layer: r for r in weight_reads(model) if r.values and r.always}
    for name, module in model.named_modules():
        # Each of its paths reads the weight. peft's own layer around it adds the adapter first.
        if type(module) is nn.MultiheadAttention and not name.endswith("base_layer"):
            reads[module.out_proj] = Read(module.out_proj, "MultiheadAttention.forward", True, True)
    return {
        name: reads[module]
        for name, module in model.named_modules()
        if module in reads and isinstance(module, lora.LoraLayer) and module.lora_B
    }


def weight_reads(model: nn.Module) -> Iterator[Read]:
    """What the source of each module's `forward`, and of the methods that it calls, shows."""
    for module in model.modules():
        if _is_models_own(module):
            # accelerate's hooks keep the real forward aside; Liger binds its own to the module.
            own = vars(module).get(OLD_FORWARD, vars(module).get("forward"))
            forward = getattr(own, "__func__", None) or type(module).forward
            yield from _reads(module, forward, True, ())


def _reads(
    module: nn.Module, method: Any, always: bool, callers: tuple[Any, ...]
) -> Iterator[Read]:
    function = inspect.unwrap(method)
    if not isinstance(function, FunctionType) or function in callers:
        return
    for path, conditions, aliased, spares_int8 in accesses(function):
        owner = module if path[0] == "super" else _descend(module, path[:-1])
        called = _method(owner, function, path)
        if called is None and "weight" not in path[1:]:
            continue
        reached = holds(conditions, function, module)
        if reached is False:
            continue
        surely = always and reached is True
        if called is not None:
            yield from _reads(owner, called, surely, (*callers, function))
            continue
        at = path.index("weight")
        layer = _descend(module, path[:at])
        if layer is None or (spares_int8 and layer.weight.dtype == torch.int8):
            continue
        use = next((step for step in path[at + 1 :] if step != "data"), "")
        if use == "dtype" and surely:  # it is taken to cast the input, which becomes integers
            yield Read(layer, function.__qualname__, values=False, always=True)
        elif use != "dtype" and use not in _METADATA and not use.startswith(("is_", "_")):
            yield Read(layer, function.__qualname__, values=True, always=surely and not aliased)


def _method(module: nn.Module, caller: FunctionType, path: tuple[str, ...]) -> Any:
    """The function behind `self.name`, `self.child.name` or `super().name`, if any."""
    if not _is_models_own(module):
        return None
    classes, name = type(module).mro(), path[-1]
    if path[:-1] == ("super",):
        names = [kind.__qualname__ for kind in classes]
        owner = caller.__qualname__.rpartition(".")[0]
        classes = classes[names.index(owner) + 1 :] if owner in names else []
    found = next((vars(k)[name] for k in classes if k is not nn.Module and name in vars(k)), None)
    return found if isinstance(found, FunctionType) else None


def _is_models_own(module: nn.Module | None) -> bool:
    """Whether this is a parent, and not one of the adapter layers that know about quantization."""
    if module is None or not module._modules:
        return False
    return not type(module).__module__.startswith(("peft.", "safeq."))


def _descend(module: Any, path: tuple[str, ...] | list[str]) -> Any:
    """The submodule at `path`, or None."""
    for step in path:
        module = getattr(module, "_modules", {}).get(step)
    return module
