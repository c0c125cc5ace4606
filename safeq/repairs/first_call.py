"""Parents with code of their own, which are judged by what they do on their first call.

Such a parent is watched only if its code names both `weight` and a quantized layer. Its first call
is then rehearsed on a copy of the arguments, and the layers whose packed bytes it computed with are
dequantized before the real call goes on. The others that it names get a guard: see guard.py.
"""

import copy
import functools
import inspect
import weakref
from types import FunctionType, MethodType
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from torch.overrides import TorchFunctionMode

from safeq.diagnosis.adapters import saved_name
from safeq.diagnosis.bypass import skip_it
from safeq.diagnosis.observation import Observation
from safeq.diagnosis.parents import Read, own_names, package_of, seen_reads
from safeq.diagnosis.trial import undisturbed, undo_after_trial
from safeq.nn.hooks import detached
from safeq.private.accelerate import OLD_FORWARD
from safeq.private.torch import call_hook_tables, is_sharded
from safeq.repairs import dequantize_for
from safeq.repairs.guard import guard, remove_guard
from safeq.repairs.skip_list import record_dense_layers
from safeq.weights import holds_floats, quantized_layers

# Libraries that know about quantized weights, or whose reads diagnosis/parents.py lists.
_KNOWN = {"torch", "transformers", "diffusers", "peft", "accelerate", "bitsandbytes", "safeq"}


# For each watched parent, the model whose config lists the dense layers.
_models: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def watch_first_calls(model: nn.Module) -> None:
    foreign_code = functools.cache(_foreign_code)  # most modules share their class with others
    for module in model.modules():
        if module._modules and _named_layers(module, foreign_code(*_forward_of(module))):
            _watch(module, weakref.ref(model))
    for module in model.modules():
        if isinstance(module, BaseTuner):
            watch_through(module)


def watch_through(tuner: BaseTuner) -> None:
    """A tuner calls its model's `forward` directly, past that model's hooks."""
    if _is_watched(tuner.model):
        _watch(tuner, None)


def stop_watching_calls(model: nn.Module) -> None:
    for module in model.modules():
        _unwatch(module)
    for _, layer in quantized_layers(model):
        remove_guard(layer)


@torch.compiler.disable(
    reason="safeq must see whether this module computes with a quantized layer's .weight: call "
    "the model once before compiling it"
)
def rehearse(module: nn.Module, args: Any, kwargs: Any) -> None:
    """A forward pre-hook that removes itself."""
    if (trial := undo_after_trial.get()) is not None:  # the next call is the first again
        for each in filter(_is_watched, module.modules()):
            trial.callback(_watch, each, None)
    _unwatch(module)
    parent = module.model if isinstance(module, BaseTuner) else module
    if parent is not module and not _is_watched(parent):
        return
    if any(is_sharded(layer) for _, layer in quantized_layers(parent)):
        return  # FSDP owns these weights, and a further call would upset its order
    model = _models[parent]() if parent in _models and trial is None else None
    watched = [m for m in parent.modules() if m is parent or _is_watched(m)]
    for each in watched:
        _unwatch(each)
    ran, dequantized_there = {parent}, set()
    try:
        for training in True, False:  # many fused kernels run only in one mode
            while _repair(parent, seen := _observe(parent, training, args, kwargs)):
                if model is not None:
                    record_dense_layers(model)
            ran |= seen.ran
            dequantized_there |= seen.dequantized
    except BaseException:
        for each in module, *watched:
            _watch(each, None)
        raise
    for each in watched:
        if each not in ran:
            _watch(each, None)
            continue
        code = _foreign_code(*_forward_of(each))
        for name, layer in _named_layers(each, code).items():
            if layer not in dequantized_there:
                guard(layer, name, code)


def _forward_of(module: nn.Module) -> tuple[Any, type]:
    # accelerate's hooks keep the real forward aside; Liger binds its own to the module.
    own = detached(vars(module).get(OLD_FORWARD, vars(module).get("forward")))
    return getattr(own, "__func__", own) or type(module).forward, type(module)


def _foreign_code(method: Any, owner: type) -> list[FunctionType]:
    """`method` and all that it may call, outside the known libraries."""
    functions, waiting, seen = [], [method], set()
    while waiting:
        found = waiting.pop()
        if isinstance(found, MethodType | staticmethod | classmethod):
            found = found.__func__
        found = found.fget if isinstance(found, property) else found
        if not isinstance(found, FunctionType) or found in seen:
            continue
        seen.add(found)
        waiting.append(inspect.unwrap(found))
        if package_of(found) not in _KNOWN:
            functions.append(found)
            scopes, used = [found.__globals__, *map(vars, owner.mro())], own_names(found)
            waiting += [scope[name] for scope in scopes for name in used if name in scope]
    return functions


def _named_layers(parent: nn.Module, code: list[FunctionType]) -> dict[str, nn.Module]:
    """The packed layers whose weight `code` may read."""
    names = set[str]().union(*map(own_names, code))
    if "weight" not in names or names & {
        "quant_state",
        "SCB",
    }:  # with those it dequantizes by itself
        return {}
    layers = {}
    for name, layer in quantized_layers(parent):
        steps = [step for step in saved_name(name).split(".") if not step.isdigit()]
        if (not steps or steps[-1] in names) and not holds_floats(layer):
            layers[saved_name(name)] = layer
    return layers


def _observe(parent: nn.Module, training: bool, args: Any, kwargs: Any) -> Observation:
    def forward() -> None:
        with _CopyDetached():  # the call may add to a cache, or write to its inputs
            own_args, own_kwargs = copy.deepcopy((args, kwargs))
        parent.forward(*own_args, **own_kwargs)

    with undisturbed(parent, training):
        seen = Observation(parent, forward)
    torch.clear_autocast_cache()  # its casts were made without gradients
    return seen


def _repair(parent: nn.Module, seen: Observation) -> bool:
    """Whether any layer was misread. A read that fails hides those after it."""
    names = {layer: name for name, layer in quantized_layers(parent)}
    reads: list[Read] = seen.misreads()
    for read in reads:
        if not dequantize_for(read, parent):
            name = saved_name(names[read.layer])
            raise RuntimeError(
                f"{read.reader} uses the .weight of {name} directly, which holds packed integers, "
                "and the layer cannot be dequantized while it is merged or replicated. "
                f"{skip_it(name)}"
            )
        seen_reads[read.layer] = read.reader, read.values, read.always
        if (trial := undo_after_trial.get()) is not None:
            trial.callback(seen_reads.pop, read.layer, None)
    return bool(reads)


class _CopyDetached(TorchFunctionMode):
    """`deepcopy` refuses a tensor that autograd has computed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__deepcopy__":
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _is_watched(module: nn.Module) -> bool:
    return rehearse in _pre_hooks(module).values()


def _pre_hooks(module: nn.Module) -> dict[int, Any]:
    return vars(module).get("_forward_pre_hooks", {})


def _watch(module: nn.Module, owner: Any) -> None:
    if not _is_watched(module):
        module.register_forward_pre_hook(rehearse, with_kwargs=True)
    if owner is not None:
        _models[module] = owner


def _unwatch(module: nn.Module) -> None:
    """Not by handle: a copy of the model has the hook too."""
    for key in [key for key, hook in _pre_hooks(module).items() if hook is rehearse]:
        for table in call_hook_tables(module).values():
            if isinstance(table, dict):
                table.pop(key, None)
