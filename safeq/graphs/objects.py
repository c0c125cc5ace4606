"""Python objects as a key: their contents, their classes, and what their code refers to."""

import collections
import contextvars
import dis
import enum
import functools
import logging
import operator
import pathlib
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum)
_IMMUTABLE = (
    *PLAIN,
    *(bytes, complex, range, re.Pattern, pathlib.PurePath, torch.layout, torch.memory_format),
    *(types.EllipsisType, types.UnionType, types.GenericAlias),
)
# No result depends on what these hold.
_INERT = (logging.Logger, type(threading.Lock()), type(threading.RLock()), torch.finfo, torch.iinfo)
STAND_INS = ("safeq.graphs", "safeq.memory")  # their objects and hooks change no result
_SEQUENCES = (list, set, collections.deque)
_SEE_THROUGH = {object, dict, tuple, frozenset, types.SimpleNamespace, *_SEQUENCES}
_SEE_THROUGH |= {collections.OrderedDict, collections.defaultdict}
_LIBRARIES = {
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "accelerate",
    "liger_kernel",
    "numpy",
    "safeq",
}
_MOST_VALUES = 20_000  # behind one attribute. Each is compared on every call.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of a class's `__flags__`


class Opaque(Exception):
    """The object could change without the key changing."""


class Objects:
    """Describes objects, and notes where it looked, so that `unchanged` is quick.

    The user's code is followed into every global and closure that it names. Of an installed
    library's code only the functions that it calls are noted, since those get monkeypatched.
    """

    def __init__(self, special: Callable[[Any], Hashable | None]) -> None:
        self._special = special  # describes the values that are no ordinary objects
        self._containers: list[Collection[Any]] = []
        self._views: list[Collection[Any]] = []
        self._readers: list[Callable[[], Any]] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._classes: set[type] = {torch.nn.Module}
        self._budget = 0

    def note(self, table: Any) -> None:
        """Have `unchanged` compare the values of a dict or of a class's namespace."""
        self._containers.append(table)
        if table:
            self._views.append(table.values())

    def read(self, reader: Callable[..., Any], *args: Any) -> Any:
        self._readers.append(functools.partial(reader, *args))
        return reader(*args)

    def freeze(self) -> None:
        self._sizes, self._contents = list(map(len, self._containers)), list(self._current())

    def unchanged(self) -> bool:
        return self._sizes == list(map(len, self._containers)) and all(
            map(operator.is_, self._contents, self._current())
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
        if isinstance(value, _INERT) or _module_of(type(value)).startswith(STAND_INS):
            return type(value).__name__
        if id(value) in self._seen:
            return Identity, self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._mutable(value)

    def _mutable(self, value: Any) -> Hashable:
        if isinstance(value, type):
            return value, None if _is_library(_module_of(value)) else self._members(value)
        if isinstance(value, types.FunctionType):
            return Identity(value), self._referents(value)
        if isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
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
        if isinstance(value, staticmethod | classmethod):
            return self._value(value.__func__)
        if isinstance(value, property):
            return self._value(value.fget)
        if isinstance(value, weakref.ref):
            return self._value(self.read(value))
        if isinstance(value, contextvars.ContextVar):
            return self._value(self.read(value.get, None))
        kind = type(value)
        is_code = callable(value) or hasattr(kind, "__get__")
        if is_code and _is_library(_module_of(kind)):  # an operator, a kernel or a descriptor
            wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
            return Identity(value), self._value(wrapped)
        if not all(base in _SEE_THROUGH or _is_python(base) for base in kind.__mro__):
            raise Opaque(f"a {kind.__name__}")
        return self._value(kind), self._items(value), self._attributes(value)

    def _items(self, value: Any) -> Hashable:
        if isinstance(value, dict):
            self._containers.append(value)
            self._views += [dict.keys(value), dict.values(value)]
            return self._value(tuple(dict.items(value)))
        if isinstance(value, _SEQUENCES):
            self._containers.append(value)
            self._views.append(value)
        return (
            self._value(tuple(value)) if isinstance(value, (*_SEQUENCES, tuple, frozenset)) else 0
        )

    def _attributes(self, value: Any) -> Hashable:
        slots = [
            self.read(getattr, value, name, None)
            for base in type(value).__mro__
            for name, member in vars(base).items()
            if _is_python(base) and isinstance(member, types.MemberDescriptorType)
        ]
        table = self._items(self.read(vars, value)) if hasattr(value, "__dict__") else None
        return self._value(tuple(slots)), table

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
                if not isinstance(member, types.FunctionType):
                    parts.append((name, self._value(member)) if _is_setting(name) else None)
                elif name == "forward" or not (name == "__init__" or _is_library_code(member)):
                    parts.append((name, self._value(member)))
                else:
                    parts.append(member)
        return tuple(filter(None, parts))

    def _referents(self, function: types.FunctionType) -> Hashable:
        cells = [self.read(getattr, cell, "cell_contents") for cell in _filled_cells(function)]
        names = _names(function.__code__, "LOAD_GLOBAL")
        if _is_library_code(function):
            look_up = function.__globals__.get
            called = [self.read(look_up, name) for name in names if callable(look_up(name))]
            cells = [cell for cell in cells if isinstance(cell, types.FunctionType)]
            return self._value(tuple(cells)), tuple(map(self._callee, called))
        code, *defaults = (
            self.read(getattr, function, name)
            for name in ("__code__", "__defaults__", "__kwdefaults__")
        )
        named = self._named(function.__globals__, names, code, set())
        imported = self._named(sys.modules, _names(code, "IMPORT_NAME"), code, set())
        return code, self._value((*cells, *defaults)), self._attributes(function), named, imported

    def _callee(self, function: Any) -> Hashable:
        is_users = isinstance(function, types.FunctionType) and not _is_library_code(function)
        return self._value(function) if is_users else Identity(function)

    def _named(
        self, table: dict[str, Any], names: Sequence[str], code: types.CodeType, seen: set[Any]
    ) -> Hashable:
        """Of a Python module among them, every attribute that the code reads of anything."""
        parts = []
        for name in filter(table.__contains__, names):
            value = self.read(table.get, name)
            if not isinstance(value, types.ModuleType):
                parts.append(self._value(value))
            elif value not in seen:
                seen.add(value)
                attributes = _names(code, "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
                parts.append(self._named(vars(value), attributes, code, seen))
        return tuple(parts)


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


def _is_setting(name: str) -> bool:
    return not name.startswith(("__", "_abc_"))


def _is_python(cls: type) -> bool:
    """Whether the class adds no state to its instances that only compiled code can reach."""
    native = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not native


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and bool(re.search(r"\b(site|dist)-packages\b", file))


def _is_library_code(function: types.FunctionType) -> bool:
    return _is_library(function.__globals__.get("__name__"))  # a decorator copies `__module__`


def _filled_cells(function: types.FunctionType) -> list[types.CellType]:
    return [cell for cell in function.__closure__ or () if cell != types.CellType()]


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    """The names that those bytecode operations use, in the code and in what is nested in it."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    for constant in code.co_consts:
        names += _names(constant, *operations) if isinstance(constant, types.CodeType) else ()
    return tuple(dict.fromkeys(names))
