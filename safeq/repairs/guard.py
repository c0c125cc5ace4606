"""An error for a parent that computes with packed bytes on a path that its first call skipped.

The weight gets a subclass of its own class, which sees every torch function that is applied to it.
So the parent needs no hook, and a call that leaves the weight alone costs nothing more.
"""

import functools
import inspect
import weakref
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from safeq.diagnosis.bypass import skip_it
from safeq.diagnosis.observation import READ_NO_VALUES
from safeq.private.torch import no_subclass_overrides
from safeq.weights import STATE_ATTRIBUTES
from safeq.weights.bnb.layers import is_writable

_DEQUANTIZERS = ("safeq.", "peft.", "bitsandbytes.")  # they know what the bytes mean
_PARAMETER_METHODS = ("to", "__torch_function__")
_parents_code: weakref.WeakSet[CodeType] = weakref.WeakSet()


def guard(layer: Any, name: str, code: list[FunctionType]) -> None:
    """From now on, `code` raises if it makes floats from the packed weight of the layer `name`."""
    if is_writable(layer):
        _parents_code.update(function.__code__ for function in code)
        _mark(layer.weight, name)


def remove_guard(layer: Any) -> None:
    if kind := vars(type(layer.weight)).get("unguarded"):
        layer.weight.__class__ = kind


def _mark(tensor: torch.Tensor, name: str) -> None:
    if not hasattr(type(tensor), "unguarded"):
        tensor.__class__ = _guarded(type(tensor), name)


@functools.cache
def _guarded(kind: Any, name: str) -> type:
    overrides = issubclass(kind, nn.Parameter) and inspect.ismethod(kind.__torch_function__)

    def dispatch(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if overrides:
            return kind.__torch_function__(func, types, args, kwargs)
        with no_subclass_overrides():
            return func(*args, **kwargs)

    class Guarded(kind):
        unguarded = kind

        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            try:
                result = dispatch(func, types, args, kwargs or {})
            except RuntimeError as error:  # such as integers in a matmul with floats
                if not isinstance(error, torch.OutOfMemoryError) and (reader := _reader()):
                    raise _misread(reader, name) from error
                raise
            return result if func in READ_NO_VALUES else _follow(result, name)

        def to(self, *args: Any, **kwargs: Any) -> Any:
            """bitsandbytes' own returns a parameter of its own class."""
            return _follow(super().to(*args, **kwargs), name)

    Guarded.__name__ = Guarded.__qualname__ = kind.__name__  # by which peft recognizes it
    return Guarded


def _follow(result: Any, name: str) -> Any:
    """Views and copies of the bytes are guarded in turn."""
    parts = result if isinstance(result, tuple | list) else [result]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if torch.compiler.is_compiling():  # a trace has no frames to look at, and cannot mark a view
        if any(tensor.is_floating_point() for tensor in tensors):
            raise _misread("Compiled code", name)
    elif tensors and (reader := _reader()):
        for tensor in tensors:
            if tensor.is_floating_point():
                raise _misread(reader, name)
            _mark(tensor, name)
    return result


def _reader() -> str | None:
    """The parent's function that made this call. A hook or another module is not the parent."""
    frame = inspect.currentframe()
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if code in _parents_code:
            return code.co_qualname
        method = module.startswith("bitsandbytes.") and code.co_name in _PARAMETER_METHODS
        knows = module.startswith(_DEQUANTIZERS) or not STATE_ATTRIBUTES.isdisjoint(code.co_names)
        if module == nn.Module.__module__ or (knows and not method and module != __name__):
            return None
        frame = frame.f_back
    return None


def _misread(reader: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{reader} computes with the .weight of {name} directly, which holds packed integers. "
        f"The first call did not take this path, so the layer has stayed quantized. {skip_it(name)}"
    )
