"""Running a module's own code on a proxy of the module, to learn what it computes.

Neither way of running it can change anything. A trace gives the code symbols in place of all that
it refers to. A self-test gives it made-up tensors, and only if it refers to nothing but torch.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from operator import attrgetter
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch
from torch import nn

from safeq.errors import let_interrupts_through
from safeq.ops.fusion import unobserved

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_ARITHMETIC = {"float", "int", "len"}  # the builtins that a self-test allows
_MOST_TERMS = 1000


class Unknown(Exception):
    """The code does something that cannot be observed."""


class Reads:
    """The attributes and globals on which an observation rests."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, dict[str, Any]()
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self.attribute("__class__.forward")
        self.attribute("__class__")

    def attribute(self, name: str) -> Any:
        value = self._attributes[name] = attrgetter(name)(self._module)
        self._get, self.values = attrgetter(*self._attributes), tuple(self._attributes.values())
        return value

    def hold(self) -> bool:
        for scope, name, value in self._globals.values():
            if scope.get(name) is not value:
                return False
        return self._get(self._module) == self.values

    def proxy(self, substitute: Callable[[str, Any], Any]) -> Any:
        """Has the module's plain attributes. For any other, it has `substitute(name, value)`."""

        def get(_: Any, name: str) -> Any:
            value = getattr(self._module, name)
            parts = value if type(value) is tuple else (value,)
            is_plain = all(isinstance(part, _PLAIN) for part in parts)
            return self.attribute(name) if is_plain else substitute(name, value)

        return type("Proxy", (), {"__getattribute__": get, "__setattr__": _refuse})()

    def require_pure(self, function: Any, callers: tuple[Any, ...] = ()) -> None:
        """Raises unless the function depends on its arguments alone, and only calls torch."""
        function = function.func if type(function) is functools.partial else function
        if isinstance(function, BuiltinFunctionType) and _is_torch(function.__module__):
            return
        if not isinstance(function, FunctionType) or function in callers:
            raise Unknown
        scope = function.__globals__
        if scope is vars(nn.functional):
            return
        if function.__closure__:
            raise Unknown
        for name in global_names(function.__code__):
            if isinstance(value := scope.get(name), ModuleType):
                if not _is_torch(value.__name__):
                    raise Unknown
            elif value is not None or name not in _ARITHMETIC:
                self._globals[id(scope), name] = scope, name, value
                self.require_pure(value, (*callers, function))

    def pure_forward(self, **tensors: torch.Tensor) -> Callable[..., Any]:
        """The module's forward, with `tensors` in place of its own."""

        def substitute(name: str, value: Any) -> Any:
            if name in tensors:
                return tensors[name]
            is_method = isinstance(value, MethodType) and value.__self__ is self._module
            if isinstance(value, nn.Module | torch.Tensor):
                raise Unknown
            self.attribute(name)
            self.require_pure(value.__func__ if is_method else value)
            return MethodType(value.__func__, proxy) if is_method else value

        proxy, forward = self.proxy(substitute), type(self._module).forward
        self.require_pure(forward)
        return MethodType(forward, proxy)


def _is_torch(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("torch", "math")


def _refuse(*_: Any) -> NoReturn:
    raise Unknown


@functools.cache
def global_names(code: CodeType) -> tuple[str, ...]:
    """Those that the code reads. Raises if it writes one, or imports."""
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"):
            raise Unknown
        if instruction.opname == "LOAD_GLOBAL":
            names.append(instruction.argval)
    for constant in code.co_consts:
        names += global_names(constant) if isinstance(constant, CodeType) else ()
    return tuple(dict.fromkeys(names))


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """An observation that fails is dropped. The caller's modes neither see nor change it."""
    try:
        with unobserved(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:
        let_interrupts_through(error)


def made_up(*shape: int, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agree(found: Any, exact: torch.Tensor) -> bool:
    """In every row, to float32's precision."""
    if type(found) is not torch.Tensor or found.shape != exact.shape:
        return False
    return bool(((found - exact).norm(dim=-1) <= 2e-6 * exact.norm(dim=-1)).all())


# Other globals


class _Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any], own: dict[str, Any]) -> None:
        super().__init__(own)
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


def with_globals(function: Any, own: dict[str, Any]) -> Any:
    """A copy of the function, decorators and all, for which `own` shadows its module's globals."""
    if not isinstance(function, FunctionType):
        raise Unknown
    scope, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        if "globals" in global_names(function.__code__):
            raise Unknown
        kept = {name: scope[name] for name in ("__name__", "__builtins__") if name in scope}
        return _copy(function, _Globals(scope.__getitem__, kept | own), cells)
    holds = [cell != CellType() and cell.cell_contents is inner for cell in cells]
    if not any(holds):
        raise Unknown
    new = CellType(with_globals(inner, own))
    return _copy(function, scope, tuple(new if h else c for h, c in zip(holds, cells, strict=True)))


def _copy(function: Any, scope: dict[str, Any], cells: tuple[CellType, ...]) -> Any:
    # The interpreter caches what globals it finds in the code object.
    copy = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# Traces


class Term:
    """A value in a trace: the result of `operation` on `operands`. It has no truth value."""

    __slots__ = ("log", "operands", "operation")

    def __init__(self, log: list["Term"], operation: str, *operands: Any) -> None:
        if len(log) > _MOST_TERMS:
            raise Unknown
        self.log, self.operation, self.operands = log, operation, operands
        log.append(self)

    def __getattr__(self, name: str) -> "Term":
        return Term(self.log, f".{name}", self)

    def __call__(self, *args: Any, **kwargs: Any) -> "Term":
        return Term(self.log, "keywords" if kwargs else "call", self, *args, *kwargs.values())

    def __iter__(self) -> Iterator["Term"]:
        return iter([Term(self.log, "item", self) for _ in range(2)])  # as cos and sin are

    __bool__ = _refuse


def _operator(name: str) -> Callable[..., Term]:
    return lambda self, *others: Term(self.log, name, self, *others)


for _name in "add sub mul truediv floordiv matmul pow".split():  # noqa: SIM905
    setattr(Term, f"__{_name}__", _operator(_name))
    setattr(Term, f"__r{_name}__", _operator(_name))
for _name in "neg getitem eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Term, f"__{_name}__", _operator(_name))


def trace(module: nn.Module, reads: Reads) -> tuple[list[Term], Any]:
    """All that the forward did, up to the first step that depends on a value, and its result.

    Each argument is an "input" term, and each use of a child a "child" term with its name.
    """
    log: list[Term] = []
    result = None
    with contextlib.suppress(Unknown, TypeError, AttributeError, ValueError, LookupError):
        forward = inspect.unwrap(type(module).forward)
        code = forward.__code__
        global_names(code)
        cells = tuple(CellType(Term(log, "global")) for _ in code.co_freevars)
        symbolic = _copy(forward, _Globals(lambda _: Term(log, "global"), {}), cells)
        proxy = reads.proxy(
            lambda name, _: Term(log, "child" if name in module._modules else "attribute", name)
        )
        result = symbolic(proxy, *(Term(log, "input") for _ in range(code.co_argcount - 1)))
    return log, result


def child_called(term: Any) -> tuple[str, Term] | None:
    """The name of the child and its input, if the term is a child's call on one value."""
    if not (type(term) is Term and term.operation == "call" and len(term.operands) == 2):
        return None
    callee, operand = term.operands
    is_child = callee.operation == "child" and type(operand) is Term
    return (callee.operands[0], operand) if is_child else None
