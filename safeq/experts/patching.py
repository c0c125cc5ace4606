"""What `patch` and `unpatch` do to experts: from and to bitsandbytes' `replace_parameter_4bit`."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bitsandbytes.nn import Params4bit, parametrize
from torch import nn
from transformers import PreTrainedModel

from safeq.experts import interface
from safeq.experts.interface import Shape
from safeq.experts.liger import KeepsForward, is_liger
from safeq.experts.lora import ParamWrapper, swap_wrapper
from safeq.experts.module import Experts, stacks, swap_in
from safeq.experts.packing import flat_shape
from safeq.experts.saving import save_as_they_are
from safeq.experts.stack import Stack
from safeq.nn.hooks import forward_replaced, set_class
from safeq.report import Finding
from safeq.weights.faults import fault, naming, show
from safeq.weights.fields import Reading
from safeq.weights.live import read_layer
from safeq.weights.stock import write
from safeq.weights.watch import current_weight, watch_of


@dataclass
class Adoption:
    """The layers of experts that `replace_parameter_4bit` has quantized, all found sound."""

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
                vars(module)["merged_adapters"].clear()  # peft added them to a decoded copy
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
        states = _parametrized_states(module)
        if not states or not interface.is_supported(module):
            continue
        reason = _obstacle(module, states)
        if reason is None:
            readings = {key: _read(module, key, f"{name}.{key}") for key in states}
            reason = _mismatch(module, readings)
        if reason is None:
            adoption.layers[module] = readings
            continue
        message = f"These 4-bit experts stay on bitsandbytes, since {reason}."
        fix = "Load the model with safeq.load."
        adoption.findings.append(Finding("not-patched", name, message, fix, "warning"))
    return adoption


def _parametrized_states(module: Any) -> dict[str, Any]:
    return {
        name: steps[0].quant_state
        for name, steps in (module._modules.get("parametrizations") or {}).items()
        if isinstance(steps[0], parametrize.Bnb4bitParametrization)
    }


def _obstacle(module: Any, states: dict[str, Any]) -> str | None:
    if not set(states) == set(interface.stack_names(module)) == set(module.parametrizations):
        return "other parameters than their two stacks are parametrized, or only one stack"
    # peft 0.21 and 0.22 leave a step of theirs behind after each forward.
    later = [step for steps in module.parametrizations.values() for step in list(steps)[1:]]
    if any(not type(step).__module__.startswith("peft.") for step in later):
        return "their stacks have a further parametrization"
    if forward_replaced(module) and not is_liger(module.forward):
        return "their forward is replaced"
    return None


def _read(module: Any, key: str, name: str) -> tuple[Shape, Reading]:
    steps = module.parametrizations[key]
    state = copy.copy(steps[0].quant_state)
    shape: Any = getattr(state, "shape", None)
    if not isinstance(shape, tuple) or len(shape) != 3:
        with naming(name):
            raise fault("invalid-state", "shape", "experts, rows and columns", show(shape))
    state.shape = flat_shape(shape)
    holder = nn.Module()
    holder.stack = Params4bit(steps.original.data, quant_state=state, bnb_quantized=True)
    return tuple(shape), read_layer(Stack(holder, "stack", shape), name)  # type: ignore[return-value]


def _mismatch(module: nn.Module, readings: dict[str, tuple[Shape, Reading]]) -> str | None:
    shapes = {name: shape for name, (shape, _) in readings.items()}
    blocksize = max(reading.weight.format.blocksize for _, reading in readings.values())
    return interface.obstacle(module, shapes, blocksize)


def _remove_parametrizations(module: Any) -> None:
    """torch's own function edits the parametrized class, which deep copies of the model share."""
    parametrizations = module._modules.pop("parametrizations")
    for name in interface.stack_names(module):  # peft nests its wrappers, and so its keys, in order
        module._parameters[name] = parametrizations[name].original
    set_class(module, type(module).__bases__[0])
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._state_dict_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "func", hook).__module__ == parametrize.__name__:
                del hooks[key]


def describe(model: nn.Module) -> Iterator[tuple[str, Stack, str]]:
    """Each stack's name, the stack, and how its adapter runs."""
    adapted = {m.stack() for m in model.modules() if isinstance(m, ParamWrapper)}
    for name, stack in stacks(model):
        if forward_replaced(stack.owner):
            yield name, stack, "experts whose forward is replaced"
        else:
            yield name, stack, f"experts, {'adapter fused' if stack in adapted else 'no adapter'}"


def check_release(model: nn.Module) -> None:
    """Raise for whatever would make `release` fail or give wrong results."""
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
            state = stack.quant_state.as_dict() | {"shape": stack.shape}
            data = stack.weight.data
            setattr(module, stack.name, nn.Parameter(data, requires_grad=False))
            parametrize.replace_parameter_4bit_prequantized(module, stack.name, state, data.device)
