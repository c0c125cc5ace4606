"""What `patch` and `unpatch` do to experts: from and to bitsandbytes' `replace_parameter_4bit`."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from safeq.experts import interface
from safeq.experts.interface import KeepsForward, Shape, is_liger, save_as_they_are
from safeq.experts.lora import ParamWrapper, swap_wrapper
from safeq.experts.module import Experts, stacks, swap_in
from safeq.experts.stack import Stack
from safeq.nn.hooks import forward_replaced, set_class
from safeq.report import Finding
from safeq.weights import current_weight, layers_and_stacks
from safeq.weights.bnb.checks import Reading
from safeq.weights.bnb.layers import stated_kind
from safeq.weights.bnb.read import read_layer
from safeq.weights.bnb.stacks import (
    parametrize_stack,
    parametrized_stacks,
    parametrized_weight,
    remove_parametrization_hooks,
)
from safeq.weights.bnb.tracking import watch_of
from safeq.weights.bnb.write import write
from safeq.weights.format import PUBLISHED, SCHEMES


@dataclass
class Adoption:
    """The layers of experts that `replace_parameter_4bit` has quantized, all found valid."""

    model: nn.Module
    findings: list[Finding] = field(default_factory=list)
    layers: dict[Any, dict[str, tuple[Shape, Reading]]] = field(default_factory=dict)

    def apply(self) -> None:
        for module, readings in self.layers.items():
            _remove_parametrizations(module)
            shapes = {name: shape for name, (shape, _) in readings.items()}
            dtype = readings["down_proj"][1].weight.format.dtype
            for stack in swap_in(module, shapes, dtype).stacks():
                reading = readings[stack.name][1]
                write(stack, reading.weight, reading.storage)
        self.layers.clear()

        for name, stack in stacks(self.model):
            watch_of(stack).name = name
        for module in self.model.modules():
            if swap_wrapper(module, module._modules.get("base_layer")):
                vars(module)["merged_adapters"].clear()  # peft added them to a dequantized copy
            if isinstance(module, KeepsForward):
                module.drop_liger()
            if isinstance(module, PreTrainedModel):
                names = [name.replace(".base_layer", "") for name, _ in stacks(module)]
                if names:
                    save_as_they_are(module, names)


def plan_adoption(model: nn.Module) -> Adoption:
    """Validate the stacks that `patch` would adopt. Raises `QuantStateError`; changes nothing."""
    adoption = Adoption(model)
    for name, module in model.named_modules():
        keys = parametrized_stacks(module)
        if not keys or not interface.is_supported(module):
            continue
        reason = _unsupported(module, keys)
        if reason is None:
            readings = {key: _read(module, key, f"{name}.{key}") for key in keys}
            reason = _mismatch(module, readings)
        if reason is None:
            adoption.layers[module] = readings
            continue
        message = f"These 4-bit experts stay on bitsandbytes, since {reason}."
        fix = "Load the model with safeq.load."
        adoption.findings.append(Finding("not-patched", name, message, fix, "warning"))
    return adoption


def _unsupported(module: Any, keys: list[str]) -> str | None:
    if not set(keys) == set(interface.stack_names(module)) == set(module.parametrizations):
        return "other parameters than their two stacks are parametrized, or only one stack"
    # peft 0.21 and 0.22 leave a step of theirs behind after each forward.
    later = [step for steps in module.parametrizations.values() for step in list(steps)[1:]]
    if any(not type(step).__module__.startswith("peft.") for step in later):
        return "their stacks have a further parametrization"
    if forward_replaced(module) and not is_liger(module.forward):
        return "their forward is replaced"
    return None


def _read(module: Any, key: str, name: str) -> tuple[Shape, Reading]:
    holder = nn.Module()
    shape, holder.stack = parametrized_weight(module, key, name)
    return shape, read_layer(Stack(holder, "stack", shape), name)


def _mismatch(module: nn.Module, readings: dict[str, tuple[Shape, Reading]]) -> str | None:
    shapes = {name: shape for name, (shape, _) in readings.items()}
    blocksize = max(reading.weight.format.blocksize for _, reading in readings.values())
    return interface.unsupported(module, shapes, blocksize)


def _remove_parametrizations(module: Any) -> None:
    """torch's own function edits the parametrized class, which deep copies of the model share."""
    parametrizations = module._modules.pop("parametrizations")
    for name in interface.stack_names(module):  # peft nests its wrappers, and so its keys, in order
        module._parameters[name] = parametrizations[name].original
    set_class(module, type(module).__bases__[0])
    remove_parametrization_hooks(module)


def check_release(model: nn.Module) -> None:
    """Raise for whatever would make `release` fail or give wrong results."""
    for name, layer in layers_and_stacks(model):
        if (kind := stated_kind(layer)) in PUBLISHED:
            raise RuntimeError(
                f"Cannot unpatch {name or 'the layer'}: it is in {SCHEMES[kind].name}, which "
                "bitsandbytes cannot run. Call safeq.merge(model) for a dense model, or save the "
                "model and load it with from_pretrained."
            )
    for name, module in model.named_modules():
        if isinstance(module, ParamWrapper):
            raise RuntimeError(
                f"Cannot unpatch {name or 'the layer'}: on 4-bit experts, stock peft adds the "
                "adapter once more on every forward. Call safeq.merge(model) for a dense model, "
                "or model.unload() first."
            )
    for name, stack in stacks(model):
        current_weight(stack)
        if stack.current_terms():
            raise RuntimeError(
                f"Unpatching would change the outputs of {name}, whose bytes hold a merged adapter "
                "only roughly. Call safeq.merge(model) for a dense model."
            )


def release(model: nn.Module) -> None:
    """Leave each layer of experts as `replace_parameter_4bit` would have made it."""
    for module in [module for module in model.modules() if isinstance(module, Experts)]:
        own = module.stacks()
        del module._stacks, module.compute_dtype
        set_class(module, module.stock_class)
        for stack in own:
            parametrize_stack(module, stack)
