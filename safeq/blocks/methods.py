"""An object in place of a module's method, which other libraries take for that bound method."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from safeq.nn.hooks import Attached


def _from_stock(attribute: str) -> Any:
    return property(lambda replacement: getattr(replacement.stock(), attribute))


class Replacement(Attached):
    """A `module`'s attribute of that `name`. Without a name it is no method, and has no `stock`."""

    module: Any = None
    name: str | None = None

    __name__, __code__, __self__ = map(_from_stock, ("__name__", "__code__", "__self__"))

    def stock(self) -> Any:
        """The method that the module would have without this."""
        if self.name is None:
            raise AttributeError(f"this {type(self).__name__} replaces no method")
        return self.previous or getattr(type(self.module), self.name).__get__(self.module)

    def call_stock(self, /, *args: Any, **kwargs: Any) -> Any:
        """Unbound: after a graph break, torch.compile finds a bound method by its name again."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return getattr(type(self.module), self.name or "")(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer, `generate` and peft choose their arguments by that of `forward`."""
        return inspect.signature(self.stock())

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this and binds it again. A deep copy then binds it to another module.

        It has no `__wrapped__`, which accelerate would follow to the end when it unwraps.
        """
        stock = self.stock().__func__
        replacement: Any = self

        def unbound(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is replacement.module:
                return replacement(*args, **kwargs)
            return stock(module, *args, **kwargs)

        unbound.__name__, unbound.__doc__ = stock.__name__, stock.__doc__
        vars(unbound)["__signature__"] = inspect.signature(stock)
        return unbound
