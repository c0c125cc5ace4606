"""The interface of a feature that runs some of a model's methods in a faster way."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from torch import nn

Stacks = dict[nn.Module, list[nn.Module]]  # blocks, under the module that calls them


class Method(NamedTuple):
    """Calling the module's method of that name calls `function(stock, *args, **kwargs)`."""

    module: nn.Module
    name: str
    function: Callable[..., Any]


class Optimization(Protocol):
    """It changes nothing itself. `blocks/model.py` installs its methods, and removes them.

    Copies and pickles get a new one. Compiled code and DataParallel's replicas run `stock`.
    """

    def methods(self) -> Iterable[Method]: ...

    def describe(self) -> Iterable[str]:
        """The report's lines: what it has done or will do, and why some calls went without it."""
