"""A module's attributes and code as a key.

A library's code is trusted to depend only on its arguments and on the functions that it calls.
Other code may use its arguments, other functions, plain constants, and the libraries that models
are made of. If it reaches further, as to a global object or a closure, its block runs eagerly.
"""

import collections
import enum
import functools
import logging
import opcode
import operator
import pathlib
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from itertools import chain
from typing import Any

import torch

from safeq.nn.hooks import Attached
from safeq.nn.libraries import MODEL_LIBRARIES, defining_module, is_hub_kernel

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum)

_IMMUTABLE = (
    *PLAIN,
    *(bytes, complex, range, re.Pattern, pathlib.PurePath, torch.layout, torch.memory_format),
    *(types.EllipsisType, types.UnionType, types.GenericAlias),
)
# No result depends on what these hold.
_INERT = (logging.Logger, type(threading.Lock()), type(threading.RLock()), torch.finfo, torch.iinfo)
_CONTAINERS = {object, dict, list, set, tuple, frozenset, types.SimpleNamespace}
_CONTAINERS |= {collections.OrderedDict, collections.defaultdict}
_LIBRARIES = MODEL_LIBRARIES | {"math"}
# They wrap those libraries' methods.
_TRUSTED = _LIBRARIES | {"trl", "kernels", "huggingface_hub", "triton", "typing_extensions"}
_INSTALLED = re.compile(r"\b(site|dist)-packages\b")
_ESCAPES = {"globals", "eval", "exec", "open", "__import__"}
_MOST_VALUES = 20_000  # behind one attribute. Each is compared on every call.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of a class's `__flags__`


class Opaque(Exception):
    """The object could change without the key changing."""


class Objects:
    """Describes objects, and notes where it looked, so that `unchanged` is quick."""

    def __init__(self, special: Callable[[Any], Hashable | None]) -> None:
        self._special = special  # describes the values that are no ordinary objects
        self._containers: list[Collection[Any]] = []
        self._views: list[Collection[Any]] = []
        self._readers: list[Callable[[], Any]] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._classes: set[type] = {torch.nn.Module}
        self._budget = 0
        self.foreign: str | None = None  # a function that is from none of the trusted libraries

    def note(self, table: Any) -> None:
        """Have `unchanged` compare the values of a dict or of a class's namespace."""
        self._containers.append(table)
        if table:
            self._views.append(table.values())

    def read(self, reader: Callable[..., Any], *args: Any) -> Any:
        self._readers.append(functools.partial(reader, *args))
        return reader(*args)

    def freeze(self) -> None:
        self._empty = [each for each in self._containers if not each]
        self._containers = [each for each in self._containers if each]
        self._sizes, self._contents = list(map(len, self._containers)), list(self._current())

    def unchanged(self) -> bool:
        return (
            not any(self._empty)
            and self._sizes == list(map(len, self._containers))
            and all(map(operator.is_, self._contents, self._current()))
        )

    def _current(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._views), map(operator.call, self._readers))

    def describe(self, value: Any, with_members: bool = False) -> Hashable:
        """Equal for objects that behave alike. Raises `Opaque` if that cannot be known."""
        self._budget = _MOST_VALUES
        try:
            return self._members(value) if with_members else self._value(value)
        except RecursionError:
            raise Opaque("too deep an object") from None

    def _value(self, value: Any) -> Hashable:
        self._budget -= 1
        if self._budget < 0:
            raise Opaque(f"more than {_MOST_VALUES:,} values")
        if isinstance(value, _IMMUTABLE):
            return value
        if (special := self._special(value)) is not None:
            return special
        if type(value) in (tuple, frozenset):
            return tuple(map(self._value, value))
        if isinstance(value, slice):
            return slice, self._value((value.start, value.stop, value.step))
        if isinstance(value, _INERT):
            return type(value).__name__
        if isinstance(value, Attached):  # what counts is the method that it calls
            runs_in_a_pass = getattr(value, "name", None) != "generate"
            return Attached, self._value(value.previous) if runs_in_a_pass else None
        if id(value) in self._seen:
            return Identity, self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._mutable(value)

    def _mutable(self, value: Any) -> Hashable:
        kind = type(value)
        if isinstance(value, type):
            return value, None if _is_library(_module_of(value)) else self._members(value)
        if isinstance(value, types.FunctionType):
            self._check_origin(value)
            names = self._callees if _is_library_code(value) else self._other_code
            return Identity(value), names(value)
        if isinstance(value, types.ModuleType):
            if _package(value.__name__) not in _LIBRARIES:
                raise Opaque(f"the Python module {value.__name__}")
            return Identity(value)
        if isinstance(value, types.MethodType):
            return self._value((value.__func__, value.__self__))
        if isinstance(value, types.BuiltinMethodType):  # such as random.random, or a torch function
            owner = value.__self__
            is_function = isinstance(owner, types.ModuleType) or re.match(
                "PyCapsule|pybind11", type(owner).__name__
            )
            return value, None if is_function else self._value(owner)
        if isinstance(value, functools.partial):
            return self._value((value.func, value.args, value.keywords))
        if isinstance(value, staticmethod | classmethod | property):
            return self._value(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, weakref.ref):
            return self._value(self.read(value))
        if (callable(value) or hasattr(kind, "__get__")) and _is_library(_module_of(kind)):
            wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
            return Identity(value), self._value(wrapped)  # an operator, a kernel or a descriptor
        if not all(base in _CONTAINERS or _has_only_a_dict(base) for base in kind.__mro__):
            raise Opaque(f"a {kind.__name__}")
        attributes = self._items(self.read(vars, value)) if hasattr(value, "__dict__") else None
        return self._value(kind), self._items(value), attributes

    def _items(self, value: Any) -> Hashable:
        if isinstance(value, dict):
            self._containers.append(value)
            self._views += [dict.keys(value), dict.values(value)]
            return self._value(tuple(dict.items(value)))
        if isinstance(value, list | set):
            self._containers.append(value)
            self._views.append(value)
        return self._value(tuple(value)) if isinstance(value, list | set | tuple | frozenset) else 0

    def _members(self, cls: type) -> Hashable:
        """The methods and attributes of a class and of its bases, each base once."""
        parts: list[Hashable] = []
        for base in cls.__mro__:
            if (
                base in self._classes
                or not _is_python(base)
                or _module_of(base).startswith("safeq.")
            ):
                continue
            self._classes.add(base)
            self.note(vars(base))
            for name, member in vars(base).items():
                if isinstance(member, staticmethod | classmethod):
                    member = member.__func__
                if not isinstance(member, types.FunctionType):
                    if not name.startswith(("__", "_abc_")):
                        parts.append((name, self._value(member)))
                elif name == "forward" or not (name == "__init__" or _is_library_code(member)):
                    parts.append((name, self._value(member)))
                else:
                    if name != "__init__":
                        self._check_origin(member)
                    parts.append(member)
        return tuple(parts)

    def _callees(self, function: types.FunctionType) -> Hashable:
        """What a library's function wraps, and what it calls, since that gets monkeypatched."""
        cells = (cell for cell in function.__closure__ or () if cell != types.CellType())
        held = (cell.cell_contents for cell in cells)
        held = (each.__func__ if isinstance(each, types.MethodType) else each for each in held)
        wrapped = [each for each in held if isinstance(each, types.FunctionType | Attached)]
        look_up = function.__globals__.get
        called = [self.read(look_up, n) for n in _names(function.__code__) if callable(look_up(n))]
        for callee in called:
            if isinstance(callee, types.FunctionType):
                self._check_origin(callee)
        return self._value(tuple(wrapped)), tuple(
            self._value(callee)
            if isinstance(callee, types.FunctionType) and not _is_library_code(callee)
            else Identity(callee)
            for callee in called
        )

    def _check_origin(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if not (self.foreign or _is_trusted(_package(module))):
            self.foreign = f"{module}.{function.__qualname__}"

    def _other_code(self, function: types.FunctionType) -> Hashable:
        code, *own = (
            self.read(getattr, function, name)
            for name in ("__code__", "__defaults__", "__kwdefaults__", "__dict__")
        )
        if variables := [name for name in code.co_freevars if name != "__class__"]:
            raise Opaque(f"the variable {variables[0]} of an enclosing function")
        if _ESCAPES & set(_names(code)) or any(map(_imports, _nested(code))):
            raise Opaque(f"what {function.__name__} imports, opens or evaluates")
        named = {name: self.read(function.__globals__.get, name) for name in _names(code)}
        for name, value in named.items():
            if not (callable(value) or isinstance(value, (types.ModuleType, *PLAIN, *_INERT))):
                raise Opaque(f"the global variable {name}")
        return code, self._value((*own, *named.values()))


class Identity:
    """Compares an object by identity. Holding it keeps its id from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _module_of(cls: type) -> str:
    return str(cls.__module__)  # some compiled classes have a descriptor there


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_python(cls: type) -> bool:
    """Whether the class adds no state to its instances that only compiled code can reach."""
    native = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not native


def _has_only_a_dict(cls: type) -> bool:
    return _is_python(cls) and not vars(cls).get("__slots__")


def _file_of(package: str) -> str:
    return "" if package == "__main__" else getattr(sys.modules.get(package), "__file__", "") or ""


def _is_trusted(package: str) -> bool:
    if package in _TRUSTED or package in sys.stdlib_module_names:
        return True
    return is_hub_kernel(_file_of(package))


def _is_library(module: str | None) -> bool:
    """Whether it is trusted, or at least installed."""
    package = _package(module)
    return _is_trusted(package) or bool(_INSTALLED.search(_file_of(package)))


def _is_library_code(function: types.FunctionType) -> bool:
    return _is_library(defining_module(function))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _names(code: types.CodeType) -> list[str]:
    """The globals that the code uses. The attributes that it uses are among them too."""
    return list(dict.fromkeys(name for part in _nested(code) for name in part.co_names))


def _imports(code: types.CodeType) -> bool:
    return opcode.opmap["IMPORT_NAME"] in code.co_code[::2]
