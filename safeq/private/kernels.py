"""The private names of `kernels`, which puts kernels from the Hub into a model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

# A module's own copies of the functions that it calls. A kernel replaces a copy's `forward`.
FUNCTIONS = "_kernel_funcs"
IN_PLACE = ()


def replaceable_functions(module: nn.Module) -> Iterable[nn.Module]:
    return vars(module).get(FUNCTIONS, {}).values()


def decorated(function: Any) -> Any:
    """The function inside the module that `kernels` makes of it. Anything else is returned."""
    forward: Any = type(function).forward if isinstance(function, nn.Module) else None
    if not getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
        return function
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    return cells["func"].cell_contents if "func" in cells else function
