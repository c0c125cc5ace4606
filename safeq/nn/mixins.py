"""Adding methods to instances of peft's classes, of which there are too many to subclass each."""

import functools
from typing import Any

from torch import nn

from safeq.nn.hooks import set_class


class Mixin(nn.Module):
    """A direct subclass goes before the stock class of each module that it `applies_to`."""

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
    return object.__new__(_mixed(stock))


@functools.cache
def _mixed(stock: type[nn.Module]) -> type[nn.Module]:
    for mixin in Mixin.__subclasses__():
        if mixin.applies_to(stock):
            # peft and trainers recognize these classes by their names.
            members = {"stock_class": stock, "__module__": stock.__module__}
            return type(stock.__name__, (mixin, stock), members)
    return stock
