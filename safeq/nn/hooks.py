"""What else runs when a module is called: torch's hooks, accelerate's, or a replaced forward."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, remove_hook_from_module
from accelerate.utils import align_module_device
from torch import nn
from torch.nn.modules import module as torch_module

from safeq.private.accelerate import HOOK, OLD_FORWARD
from safeq.private.torch import call_hook_tables

# Where an instance can keep a bound `forward` that hides its class's; the second is accelerate's.
FORWARD_SLOTS = ("forward", OLD_FORWARD)

# Set by a parent whose layers share a launch. It gives a layer's output for an input, or None.
siblings: ContextVar[Callable[[nn.Module, torch.Tensor], torch.Tensor | None] | None]
siblings = ContextVar("siblings", default=None)


class Attached:
    """Something that safeq has put on a module, as an attribute or as a forward pre-hook."""

    previous: Any = None  # the attribute whose place it took


def intercepted(*modules: nn.Module) -> bool:
    """Whether calling one of them does more than move its input and run its class's forward.

    Hooks for every module count too, as profilers and FLOP counters register them. What is
    `Attached` does not, since it changes no result.
    """
    for module in modules:
        if (
            module._forward_hooks
            or (module._forward_pre_hooks and not _only_attached(module._forward_pre_hooks))
            or module._backward_hooks
            or module._backward_pre_hooks
            or ("forward" in module.__dict__ and not _only_places(module))
        ):
            return True
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def forward_replaced(module: nn.Module) -> bool:
    """Whether a function of someone's own stands in for the forward of `module`'s class."""
    state = module.__dict__
    if "forward" not in state:
        return False
    forward = detached(state["forward"])
    if OLD_FORWARD in state:
        if type(forward) is not partial:
            return True
        forward = detached(state[OLD_FORWARD])
    return forward is not None and not _is_own(forward, module)


def detached(forward: Any) -> Any:
    """An instance's `forward` without all that is `Attached` to it. None is the class's own."""
    while isinstance(forward, Attached):
        forward = forward.previous
    return forward


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Change the class in place, along with any bound forward that would bypass the new one."""
    state = module.__dict__
    bound = [slot for slot in FORWARD_SLOTS if _is_own(detached(state.get(slot)), module)]
    module.__class__ = cls
    for slot in bound:
        table, key = state, slot
        while isinstance(table[key], Attached):
            table, key = vars(table[key]), "previous"
        table[key] = MethodType(cls.forward, module)


def share_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the call hooks of `source`. Handles go on working unless both have some."""
    for name, hooks in call_hook_tables(source).items():
        if hooks:
            own = getattr(target, name)
            setattr(target, name, own | hooks if own and isinstance(own, dict) else hooks)


def bring_in(module: nn.Module, device: torch.device | None = None) -> None:
    """Take accelerate's hook off one module, which keeps its tensors even if offloaded."""
    with loaded(module):
        tensors = dict(module._parameters), dict(module._buffers)
    remove_hook_from_module(module)
    module._parameters.update(tensors[0])
    module._buffers.update(tensors[1])
    if device is not None:
        module._apply(lambda tensor: tensor.to(device), recurse=False)


def loaded(module: nn.Module) -> AbstractContextManager[None]:
    """Bring in the parameters that accelerate has offloaded, unless a caller already has."""
    away = any(parameter.is_meta for parameter in module.parameters(recurse=False))
    return align_module_device(module) if away else nullcontext()


def _is_own(forward: Any, module: nn.Module) -> bool:
    return type(forward) is MethodType and forward.__func__ is type(module).forward


def _only_attached(hooks: dict[int, Any]) -> bool:
    return all(isinstance(hook, Attached) for hook in hooks.values())


def _only_places(module: nn.Module) -> bool:
    hook: Any = module.__dict__.get(HOOK)
    plain = (hook is None and OLD_FORWARD not in module.__dict__) or (
        type(hook) is AlignDevicesHook and not (hook.offload or hook.io_same_device or hook.no_grad)
    )
    return plain and (not forward_replaced(module) or _is_swifts_move(module))


def _is_swifts_move(module: nn.Module) -> bool:
    """ms-swift wraps every lora_A and lora_B, only to bring the input to the weight's device."""
    function = getattr(module.__dict__["forward"], "__func__", None)
    name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    ours = _is_own(module.__dict__.get("forward_origin"), module)
    return ours and name == ("swift.tuners.peft", "keep_device_forward")
