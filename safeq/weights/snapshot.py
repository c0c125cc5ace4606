"""Putting a model back as it was: after a trial pass, or when a change to it fails halfway.

A snapshot keeps references, not copies: a block may rebind tensors, but not write into them.
"""

import signal
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from safeq.private import accelerate
from safeq.weights.bnb.layers import is_writable, layers_and_stacks
from safeq.weights.bnb.tracking import WATCH, signed_objects

# What a module keeps state in: bitsandbytes' int8 state, accelerate's hook, transformers' config.
_HOLDERS = ("state", accelerate.HOOK, "config")


@contextmanager
def preserved_state(model: nn.Module) -> Iterator[None]:
    """Put every quantized layer back as it was.

    A stock forward moves scales, casts the bias, and can quantize damaged data again. A patched one
    writes repairs.
    """
    containers: list[Any] = []
    parameters: list[nn.Parameter] = []
    for _, layer in layers_and_stacks(model):
        if is_writable(layer) and not layer.weight.is_meta:
            owners = [layer, layer.weight, vars(layer).get("state"), vars(layer).get(WATCH)]
            owners += signed_objects(layer)
            containers += [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
            containers.append(layer._parameters)
            parameters += layer.parameters(recurse=False)
    restore = _snapshot(containers, parameters)
    try:
        yield
    finally:
        restore()


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """Put all modules, parameters and configs back if the block raises."""
    owners: list[Any] = [*model.modules(), *model.parameters()]
    for module in model.modules():
        held = [vars(module).get(name) for name in _HOLDERS]
        owners += held + configs_within(held[-1])
        owners += vars(module).get("_stacks", {}).values()  # those of experts are no submodules
    containers = [
        container
        for owner in owners
        if hasattr(owner, "__dict__")
        for container in (vars(owner), *vars(owner).values())
        if type(container) in (dict, OrderedDict, list)
    ]
    restore = _snapshot(containers, model.parameters())
    try:
        yield
    except BaseException:  # Ctrl-C included
        restore()
        raise


def _snapshot(containers: list[Any], parameters: Iterable[nn.Parameter]) -> Callable[[], None]:
    """What restores the entries of these lists and mappings, and the parameters' data."""
    entries = [list(each) if type(each) is list else dict(each) for each in containers]
    tensors = [(p, type(p), p.data, p.grad) for p in parameters]

    def restore() -> None:
        with signals_deferred():
            for container, before in zip(containers, entries, strict=True):
                container.clear()
                (container.extend if type(container) is list else container.update)(before)
            for parameter, cls, data, gradient in tensors:
                parameter.__class__ = cls
                if _place(parameter) != _place(data):
                    with torch.inference_mode(data.is_inference()):
                        parameter.data = data
                parameter.grad = gradient

    return restore


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def configs_within(config: Any) -> list[Any]:
    """The configs nested in a transformers config, such as a text model's and a vision model's."""
    parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    return [inner for part in parts if part is not None for inner in (part, *configs_within(part))]


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Run a short block to its end. Ctrl-C and other signals that arrive in it are handled then."""
    numbers = (
        signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
    )
    handlers: dict[int, Any] = {
        n: handler for n in numbers if callable(handler := signal.getsignal(n))
    }
    arrived: list[tuple[int, Any]] = []
    deferring = True

    def defer(number: int, frame: Any) -> None:
        if deferring:
            arrived.append((number, frame))
        else:  # one that is already restored may raise, and so leave this in another's place
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
