"""Layers that a framework computes by itself, with a method that it has bound to their parent.

axolotl's LoRA kernels do: they decode the weight and add the adapter. The result is right, but the
layer is never called, so safeq does not run there.
"""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType

from torch import nn

from safeq.diagnosis.source import DECODES, definition
from safeq.nn.merge_steps import base_of
from safeq.weights.live import LAYER_TYPES


def taken_over(model: nn.Module) -> dict[nn.Module, str]:
    """For each such bitsandbytes layer, the name of the function that stands in for it."""
    taken: dict[nn.Module, str] = {}
    for module in model.modules():
        for method in vars(module).values():
            if type(method) is not MethodType:
                continue
            function = inspect.unwrap(method.__func__)
            for name in _handed_on(function) if isinstance(function, FunctionType) else ():
                child = getattr(method.__self__, name, None)
                if isinstance(child, nn.Module) and isinstance(base := base_of(child), LAYER_TYPES):
                    taken[base] = f"{function.__module__}.{function.__name__}"
    return taken


def _handed_on(function: FunctionType) -> set[str]:
    """If it decodes weights, the names that it may take from `self` and that it never calls."""
    if not _decodes(function, set()) or (tree := definition(function.__code__)) is None:
        return set()
    nodes = list(ast.walk(tree))
    named = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    callees = (node.func for node in nodes if isinstance(node, ast.Call))
    called = {callee.attr for callee in callees if isinstance(callee, ast.Attribute)}
    return {*named, *_enclosed_names(function)} - called


def _decodes(function: FunctionType, seen: set[FunctionType]) -> bool:
    """Whether it mentions quantization state, or a function of its own package does for it."""
    seen.add(function)
    words, package = set(_words(function.__code__)), _package(function)
    if any(DECODES.fullmatch(word) for word in words):
        return True
    used = (function.__globals__.get(word) for word in words)
    own = (f for f in used if isinstance(f, FunctionType) and _package(f) == package)
    return any(helper not in seen and _decodes(helper, seen) for helper in own)


def _words(code: CodeType) -> Iterator[str]:
    """The names and strings that it uses, in its comprehensions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


def _package(function: FunctionType) -> str:
    return (function.__module__ or "").partition(".")[0]


def _enclosed_names(function: FunctionType) -> Iterator[str]:
    """The strings that it was made with, for `getattr(self, name)`."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            value = cell.cell_contents
            values = value if isinstance(value, tuple | list) else [value]
            yield from (name for name in values if isinstance(name, str))
