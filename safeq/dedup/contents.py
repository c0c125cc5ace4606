"""What is inside a stack right now: whose code runs there, and who is watching."""

import contextlib
import functools
import inspect
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import GenerationMixin
from transformers.modeling_layers import GradientCheckpointingLayer

from safeq.nn.hooks import FORWARD_SLOTS, Attached, detached, intercepted
from safeq.nn.libraries import MODEL_LIBRARIES, defining_module, is_hub_kernel
from safeq.private.torch import CALL_HOOKS

_LIBRARIES = MODEL_LIBRARIES | {"kernels", "fla", "swift"}
_FSDP = "torch.distributed.fsdp."
_CAPTURING, _REQUIRING = "output_capturing_hook", "make_inputs_require_grad"


class Contents(NamedTuple):
    code: Hashable  # a check of the model holds for as long as this is the same
    watched: str | None  # why someone could tell that the batch has another shape
    embedding_is_hooked: bool  # as by NEFTune, whose noise makes equal ids different tokens

    @classmethod
    def of(cls, stack: Any) -> "Contents":
        embedding, watched, is_hooked = None, None, False
        with contextlib.suppress(NotImplementedError):
            embedding = stack.get_input_embeddings()
        if intercepted():
            watched = "a global module hook is registered"
        code: list[Any] = [type(stack).forward]
        wrapped = 0  # Liger and Hub kernels may overwrite a mixer's wrapper
        modules = [*stack.children()]
        for module in modules:
            if module is None:
                continue
            attributes = module.__dict__
            modules += attributes["_modules"].values()
            code.append(type(module).forward)
            is_block = isinstance(module, GradientCheckpointingLayer)
            if is_block or "forward" in attributes:
                if any(map(_is_compiled, attributes.values())):  # which passes safeq's wrappers by
                    watched = watched or "a part of the stack is compiled"
                wrapped += not is_block and isinstance(attributes["forward"], Attached)
                code += filter(None, (_function(attributes.get(slot)) for slot in FORWARD_SLOTS))
            if (
                attributes["_forward_hooks"]
                or attributes["_forward_pre_hooks"]
                or attributes["_backward_hooks"]
                or attributes["_backward_pre_hooks"]
            ):
                for hook in (hook for table in CALL_HOOKS for hook in attributes[table].values()):
                    if _is_harmless(hook):
                        continue
                    if module is embedding:
                        is_hooked = True
                    else:
                        watched = watched or f"a module in the stack has the hook {_name(hook)}"
        if foreign := sorted(map(_name, filter(_is_foreign, set(code)))):
            watched = watched or f"{foreign[0]} is not from a library that safeq knows"
        return cls((wrapped, *code), watched, is_hooked)


def other_reader(head: Any, stack: Iterable[nn.Module]) -> str | None:
    """Why someone may see the stack's output itself, as is usual for embeddings."""
    generates = isinstance(head, GenerationMixin)
    last = head.get_output_embeddings() if generates else head.score
    parts = [*last.modules()] if isinstance(last, nn.Module) else []
    if not any(isinstance(part, nn.Linear) for part in parts):
        return "the head is not a linear layer"
    hooks = [hook for part in parts for hook in part._forward_pre_hooks.values()]
    hooks += (hook for part in (*stack, *parts) for hook in part._forward_hooks.values())
    return None if all(map(_is_harmless, hooks)) else "a hook sees the decoder's output"


def has_dropout(stack: nn.Module) -> bool:
    """Whether any is active. Attention and routers keep their rates as plain attributes."""
    return any(
        type(rate) is float and rate > 0 and (name == "p" or "drop" in name or "jitter" in name)
        for module in stack.modules()
        if module.training
        for name, rate in vars(module).items()
    )


@contextlib.contextmanager
def hooks_suspended(stack: nn.Module) -> Iterator[None]:
    """Only FSDP's, which bring the weights, and those that collect the stack's own outputs."""
    tables = [vars(module)[name] for module in stack.modules() for name in CALL_HOOKS]
    saved = [(table, table.copy()) for table in tables if table]
    for table, hooks in saved:
        for key, hook in hooks.items():
            if not (_is_fsdps(hook) or _name(hook).endswith(_CAPTURING)):
                del table[key]
    try:
        yield
    finally:
        for table, hooks in saved:
            merged = hooks | table
            table.clear()
            table.update(merged)


def _function(forward: Any) -> Any:
    """The function that an instance's `forward` calls, beneath safeq's own."""
    forward = detached(forward)
    forward = forward.func if type(forward) is functools.partial else forward
    return getattr(forward, "__func__", forward)


def _origin(function: Any) -> str:
    return defining_module(_function(function))


def _name(function: Any) -> str:
    function = _function(function)
    return getattr(function, "__qualname__", type(function).__name__)


def _is_foreign(function: Any) -> bool:
    return not all(
        _origin(each).partition(".")[0] in _LIBRARIES
        or is_hub_kernel(getattr(each, "__globals__", {}).get("__file__"))
        for each in (function, inspect.unwrap(function))
    )


def _is_compiled(value: Any) -> bool:
    return inspect.isfunction(value) and hasattr(value, "get_compiler_config")


def _is_fsdps(hook: Any) -> bool:
    return (getattr(_function(hook), "__module__", None) or "").startswith(_FSDP)


def _is_harmless(hook: Any) -> bool:
    if isinstance(hook, Attached) or _is_fsdps(hook):
        return True
    is_known = _origin(hook).startswith(("transformers.", "peft.", "trl.", "safeq."))
    return is_known and _name(hook).rpartition(".")[2].startswith((_CAPTURING, _REQUIRING))
