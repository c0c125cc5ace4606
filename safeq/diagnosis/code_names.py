"""The names that a function uses. They say where to look, and never what the function does."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

# Libraries that know about quantized weights, or whose reads known_parents.py lists.
_KNOWN = {"torch", "transformers", "diffusers", "peft", "accelerate", "bitsandbytes", "safeq"}


def package_of(function: FunctionType) -> str:
    """Where it was written. `functools.wraps` replaces its `__module__`."""
    return function.__globals__.get("__name__", "").partition(".")[0]


def own_names(function: FunctionType) -> set[str]:
    """Its attributes, globals and strings, and the strings that it was made with for `getattr`."""
    names = set(_in_code(function.__code__))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            value = cell.cell_contents
            values = value if isinstance(value, tuple | list) else [value]
            names.update(name for name in values if isinstance(name, str))
    return names


def foreign_names(method: Any, owner: type) -> set[str]:
    """The names in `method` and in all that it may call, outside the known libraries."""
    names: set[str] = set()
    waiting, seen = [method], set()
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
            names |= (used := own_names(found))
            scopes = [found.__globals__, *map(vars, owner.mro())]
            waiting += [scope[name] for scope in scopes for name in used if name in scope]
    return names


@functools.lru_cache(1024)
def _in_code(code: CodeType) -> tuple[str, ...]:
    return (*code.co_names, *_in_constants(code.co_consts))


def _in_constants(constants: tuple[Any, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, CodeType):  # a comprehension or an inner function
            yield from _in_code(constant)
        elif isinstance(constant, tuple):
            yield from _in_constants(constant)
        elif isinstance(constant, str):
            yield constant
