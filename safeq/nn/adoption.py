"""Swapping classes in place, now and whenever peft later wraps a patched layer."""

import functools
from typing import Any, NoReturn

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn

from safeq.nn.hooks import set_class
from safeq.nn.mixins import Mixin, mix_in, stock_class
from safeq.nn.trainable import decode_copies
from safeq.weights.live import holds_floats

SWAP_IN: dict[type, type[nn.Module]] = {}
STOCK: dict[type, type[nn.Module]] = {}


def register(*classes: type[nn.Module]) -> None:
    """Declare each class the swap-in for its last base class."""
    for cls in classes:
        SWAP_IN[cls.__bases__[-1]], STOCK[cls] = cls, cls.__bases__[-1]


def swap(module: nn.Module) -> None:
    """Only exact classes are swapped: a subclass may compute something else."""
    if type(module) in SWAP_IN:
        install()
        set_class(module, SWAP_IN[type(module)])
    elif (base := module._modules.get("base_layer")) is not None:
        _guard_merge(module, base)
    mix_in(module)


def restore(module: nn.Module) -> None:
    if type(module) in STOCK:
        set_class(module, STOCK[type(module)])
    elif isinstance(module, Mixin):
        set_class(module, stock_class(module))
    if vars(module).get("merge") is refuse_merge:
        del module.merge


def refuse_merge(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands in for the `merge` of peft's other methods on a patched layer."""
    raise TypeError(
        "peft would round this adapter into the quantized weight, which loses most of it, and "
        "safeq merges only LoRA in place. Keep it unmerged, or call safeq.merge(model). After "
        "safeq.unpatch(model), peft's merge runs as before."
    )


def _guard_merge(layer: Any, base: nn.Module) -> None:
    pefts = isinstance(layer, BaseTunerLayer) and type(layer).merge.__module__.startswith("peft.")
    if isinstance(layer, TrainableTokensLayer) and type(base) in STOCK | SWAP_IN:
        pefts = pefts and not holds_floats(base)  # a tied head that has stayed dense
    if pefts and (type(base) in STOCK or type(base) in SWAP_IN):
        vars(layer)["merge"] = refuse_merge


@functools.cache
def install() -> None:
    """From now on, watch for modules that are built around a patched one, in the whole process.

    peft builds its layers and tuners from stock classes, and offers no callback. Left alone, they
    would run unfused over a patched layer, and round a merged adapter away.
    """
    nn.modules.module.register_module_module_registration_hook(_adopt)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or child is None:
        return
    decode_copies(parent, name, child)
    if type(parent) in STOCK and name == "base_layer":
        swap(child)
    elif type(parent) in SWAP_IN or isinstance(parent, BaseTuner):
        if any(type(module) in STOCK or "_stacks" in vars(module) for module in child.modules()):
            swap(parent)
    elif isinstance(child, BaseTuner) and (type(child) in STOCK or isinstance(child, Mixin)):
        mix_in(parent)
    elif name == "base_layer" and type(child) in STOCK:
        _guard_merge(parent, child)
