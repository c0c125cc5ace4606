"""Which of safeq's classes takes the place of which stock one, and the layers within peft's."""

import functools
from importlib import import_module
from typing import Any, NoReturn

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from safeq.nn.hooks import set_class

SWAP_IN: dict[type, type[nn.Module]] = {}
STOCK: dict[type, type[nn.Module]] = {}


def register(*classes: type[nn.Module]) -> None:
    """Declare each class the swap-in for its last base class."""
    for cls in classes:
        SWAP_IN[cls.__bases__[-1]], STOCK[cls] = cls, cls.__bases__[-1]


@functools.cache
def install() -> None:
    """From now on, watch for modules that are built around a patched one, in the whole process.

    peft builds its layers and tuners from stock classes, and offers no callback. Left alone, they
    would run unfused over a patched layer, and round a merged adapter away.
    """
    nn.modules.module.register_module_module_registration_hook(load_swapping().adopt)


def load_swapping() -> Any:
    """The module that supplies the hook, the tuners and the layers' `merge`.

    It builds on this package, and `patch` imports it. This is for a process that gets its layers
    from a pickle or from `experts.quantize` instead, and so has imported nothing but their classes.
    """
    return import_module("safeq.swapping")


def refuse_merge(*args: Any, **kwargs: Any) -> NoReturn:
    """Stands in for the `merge` of peft's other methods on a patched layer."""
    raise TypeError(
        "peft would round this adapter into the quantized weight, which loses most of it, and "
        "safeq merges only LoRA in place. Keep it unmerged, or call safeq.merge(model). After "
        "safeq.unpatch(model), peft's merge runs as before."
    )


class Mixin(nn.Module):
    """Adds methods to instances of peft's classes, of which there are too many to subclass each.

    A direct subclass goes before the stock class of each module that it `applies_to`.
    """

    stock_class: type[nn.Module]

    @staticmethod
    def applies_to(stock: type) -> bool:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return blank_module, (self.stock_class,), self.__getstate__()


def mix_in(module: nn.Module) -> None:
    """Give one of peft's modules its mixin, if there is one."""
    stock: Any = type(module)
    if stock.__module__.startswith("peft.") and not isinstance(module, Mixin):
        set_class(module, _mixed(stock))


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, or what it was before `mix_in`."""
    mixed = isinstance(module, Mixin) and "stock_class" in vars(type(module))
    return module.stock_class if mixed else type(module)  # type: ignore[return-value]


def blank_module(stock: Any) -> nn.Module:
    """An instance without state. A pickle names this, since the class is made at run time."""
    install()
    return object.__new__(_mixed(stock))


@functools.cache
def _mixed(stock: type[nn.Module]) -> type[nn.Module]:
    for mixin in Mixin.__subclasses__():
        if mixin.applies_to(stock):
            # peft and trainers recognize these classes by their names.
            members = {"stock_class": stock, "__module__": stock.__module__}
            return type(stock.__name__, (mixin, stock), members)
    return stock


def is_adapter_layer(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer)


def base_of(layer: Any) -> Any:
    """The innermost layer under an adapter layer; any other module is its own base."""
    return layer.get_base_layer() if is_adapter_layer(layer) else layer


def base_prefix(layer: Any) -> str:
    """What the keys of `base_of(layer)` start with in the layer's state dict."""
    return "base_layer." + base_prefix(layer.base_layer) if is_adapter_layer(layer) else ""


def adapter_layers(layer: Any) -> list[Any]:
    """The peft layers around a module, outermost first."""
    return [layer, *adapter_layers(layer.base_layer)] if is_adapter_layer(layer) else []


def adapters_of(layer: Any) -> set[str]:
    return {name for part in layer.adapter_layer_names for name in getattr(layer, part)}
