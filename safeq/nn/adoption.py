"""Swapping classes in place, now and whenever peft later wraps a patched layer."""

import torch
from torch import nn

from safeq.nn import base, lora
from safeq.nn.hooks import set_class

SWAP_IN: dict[type, type[nn.Module]] = {}
STOCK: dict[type, type[nn.Module]] = {}


def register(*classes: type[nn.Module]) -> None:
    """Declare each class the swap-in for its last base class."""
    for cls in classes:
        SWAP_IN[cls.__bases__[-1]], STOCK[cls] = cls, cls.__bases__[-1]


def swap(module: nn.Module) -> None:
    """Only exact classes are swapped: a subclass may compute something else."""
    if type(module) in SWAP_IN:
        set_class(module, SWAP_IN[type(module)])


def restore(module: nn.Module) -> None:
    if type(module) in STOCK:
        set_class(module, STOCK[type(module)])


def _holds_merged(module: nn.Module | None) -> bool:
    return isinstance(module, base.QuantizedLinear) and bool(module.merged_terms)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # peft builds its layers and tuners from stock classes, and offers no callback. Left alone,
    # they would run unfused over a patched layer, and round a merged adapter away.
    if torch.compiler.is_compiling() or child is None:
        return
    if _holds_merged(parent._modules.get(name)) and not any(map(_holds_merged, child.modules())):
        raise RuntimeError(  # transformers' `dequantize` reads only the packed weight, for one
            f"Replacing {name} would drop the adapter that is merged into it. Call "
            "safeq.merge(model) for a dense model that includes it, or unmerge it first."
        )
    if isinstance(parent, lora.LoraLinear):
        swap(child)
    elif type(parent) in SWAP_IN and any(
        isinstance(module, base.QuantizedLinear) for module in child.modules()
    ):
        swap(parent)


register(base.Linear4bit, base.LinearNF4, base.LinearFP4, base.Linear8bitLt)
register(lora.Linear4bit, lora.Linear8bitLt)
nn.modules.module.register_module_module_registration_hook(_adopt)
