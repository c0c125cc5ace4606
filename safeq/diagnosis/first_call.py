"""Parents with code of their own, which are judged by what they do on their first call.

Such a parent is watched only if its code names both `weight` and a quantized layer. Its first call
is then rehearsed on a copy of the arguments, and the layers whose packed bytes it computed with are
dequantized before the real call goes on.
"""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from torch.overrides import TorchFunctionMode

from safeq.diagnosis.bypass import dequantize_for, skip_it
from safeq.diagnosis.code_names import foreign_names
from safeq.diagnosis.observation import Observation
from safeq.diagnosis.parents import Read, seen_reads
from safeq.diagnosis.skip_list import record_dense_layers, saved_name
from safeq.diagnosis.trial import undisturbed
from safeq.private.accelerate import OLD_FORWARD
from safeq.private.torch import call_hook_tables, is_sharded
from safeq.weights import quantized_layers
from safeq.weights.live import holds_floats

_QUANTIZATION_STATE = {"quant_state", "SCB"}  # code that names these dequantizes by itself

# For each watched parent, the model whose config lists the dense layers.
_models: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def watch_first_calls(model: nn.Module) -> None:
    names_by_code: dict[tuple[Any, type], set[str]] = {}
    for module in model.modules():
        # accelerate's hooks keep the real forward aside; Liger binds its own to the module.
        own = vars(module).get(OLD_FORWARD, vars(module).get("forward"))
        code = getattr(own, "__func__", own) or type(module).forward, type(module)
        if module._modules and code not in names_by_code:
            names_by_code[code] = foreign_names(*code)
        if module._modules and _may_read(module, names_by_code[code]):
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


@contextmanager
def first_calls_forgotten(model: nn.Module) -> Iterator[None]:
    """For a trial step, whose layers are put back: the next call is the first again."""
    watched = {m: _models.pop(m, None) for m in model.modules() if _is_watched(m)}
    unseen = [layer for _, layer in quantized_layers(model) if layer not in seen_reads]
    try:
        yield
    finally:
        for module, owner in watched.items():
            _watch(module, owner)
        for layer in unseen:
            seen_reads.pop(layer, None)


@torch.compiler.disable(
    reason="safeq must see whether this module computes with a quantized layer's .weight: call "
    "the model once before compiling it"
)
def rehearse(module: nn.Module, args: Any, kwargs: Any) -> None:
    """A forward pre-hook that removes itself."""
    _unwatch(module)
    parent = module.model if isinstance(module, BaseTuner) else module
    if parent is not module and not _is_watched(parent):
        return
    if any(is_sharded(layer) for _, layer in quantized_layers(parent)):
        return  # FSDP owns these weights, and a further call would upset its order
    owner = _models.get(parent)
    inner = {m: _models.get(m) for m in parent.modules() if _is_watched(m) and m is not parent}
    stop_watching_calls(parent)
    ran: set[nn.Module] = set()
    try:
        for training in True, False:  # many fused kernels run only in one mode
            while _repair(parent, seen := _observe(parent, training, args, kwargs)):
                if (model := owner and owner()) is not None:
                    record_dense_layers(model)
            ran |= seen.ran
    except BaseException:
        inner |= {module: None, parent: owner}
        ran.clear()
        raise
    finally:
        for other in inner.keys() - ran:
            _watch(other, inner[other])


def _may_read(parent: nn.Module, names: set[str]) -> bool:
    if "weight" not in names or names & _QUANTIZATION_STATE:
        return False
    for name, layer in quantized_layers(parent):
        steps = [step for step in saved_name(name).split(".") if not step.isdigit()]
        if (not steps or steps[-1] in names) and not holds_floats(layer):
            return True
    return False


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
