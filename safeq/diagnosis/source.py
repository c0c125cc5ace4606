"""What a function's source says that it takes from `self`, and under which conditions.

A model on the meta device cannot be run, and one batch does not take every branch.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

# Code that mentions one of these decodes the weight itself, or asks whether it is quantized.
DECODES = re.compile(r"quant_state|SCB|dequantize")
_ASKS = re.compile(r"is_quantized|is_loaded_in|is_floating_point|int8|bnb")

Condition = tuple[ast.expr, bool]  # a test, and the outcome that leads here


class Access(NamedTuple):
    """`self.a.b.c`, as the path ("a", "b", "c"). `super().a` has the path ("super", "a")."""

    path: tuple[str, ...]
    conditions: tuple[Condition, ...]
    aliased: bool  # assigned to a name, so its use is not known
    spares_int8: bool = False  # a cast to the weight's dtype that forgets 4-bit weights are uint8


@functools.cache
def definition(code: CodeType) -> ast.FunctionDef | None:
    """A function's syntax tree, if its source can be found."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None


@functools.cache
def accesses(function: FunctionType) -> tuple[Access, ...]:
    """Those outside tests. It leaves out weights that are used with quantization in mind."""
    tree = definition(function.__code__)
    if tree is None or not function.__code__.co_argcount:
        return ()
    body = tree.body[1:] if ast.get_docstring(tree) else tree.body
    text = "\n".join(map(ast.unparse, body))
    kept = []
    for access in _in_block(body, function.__code__.co_varnames[0], ()):
        if _spares_only_int8(access, text):
            kept.append(Access(access.path, (), aliased=False, spares_int8=True))
        elif "weight" not in access.path or not _is_guarded(access, text):
            kept.append(access)
    return tuple(kept)


def holds(conditions: tuple[Condition, ...], function: FunctionType, owner: Any) -> bool | None:
    """Whether all the conditions hold for `owner`; None if that depends on the call."""
    return _all([_outcome(test, function, owner, wanted) for test, wanted in conditions])


def _spares_only_int8(access: Access, body: str) -> bool:
    """As T5's feed-forward block does, and the architectures that copied it."""
    tests = " ".join(ast.unparse(test) for test, outcome in access.conditions if outcome)
    casts = access.path[-2:] == ("weight", "dtype")
    return casts and "weight.dtype != torch.int8" in tests and "uint8" not in body


def _is_guarded(access: Access, body: str) -> bool:
    tests = " ".join(ast.unparse(test) for test, _ in access.conditions)
    # A dtype is often taken first and asked about afterwards.
    return bool(DECODES.search(body) or _ASKS.search(body if "dtype" in access.path else tests))


def _in_block(block: list[ast.stmt], me: str, given: tuple[Condition, ...]) -> Iterator[Access]:
    for statement in block:
        yield from _in_node(statement, me, given)
        if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return):
            given += ((statement.test, False),)


def _in_node(node: ast.AST, me: str, given: tuple[Condition, ...]) -> Iterator[Access]:
    if isinstance(node, ast.If | ast.IfExp):
        for branch, outcome in (node.body, True), (node.orelse, False):
            block: Any = branch if isinstance(branch, list) else [branch]
            yield from _in_block(block, me, (*given, (node.test, outcome)))
    elif isinstance(node, ast.Assign) and (path := _path(node.value, me)):
        yield Access(path, given, aliased=True)
    elif path := _path(node, me):
        yield Access(path, given, aliased=False)
    elif not isinstance(node, ast.Compare | ast.Assert | ast.Raise | ast.JoinedStr):
        for child in ast.iter_child_nodes(node):
            yield from _in_node(child, me, given)


def _path(node: ast.AST, me: str) -> tuple[str, ...] | None:
    match node:
        case ast.Name(id=name) if name == me:
            return ()
        case ast.Call(func=ast.Name(id="super")):
            return ("super",)
        case (
            ast.Attribute(value=owner, attr=step, ctx=ast.Load())
            | ast.Subscript(value=owner, slice=ast.Constant(value=step), ctx=ast.Load())
        ):
            start = _path(owner, me)
            return None if start is None else (*start, str(step))
    return None


def _outcome(test: ast.expr, function: FunctionType, owner: Any, wanted: bool) -> bool | None:
    """Whether `test` gives `wanted`, if it reads nothing but the owner's settings and globals."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _outcome(test.operand, function, owner, not wanted)
    if isinstance(test, ast.BoolOp):
        # `a and b` is true if all are true, and `a or b` is false if all are false.
        each = isinstance(test.op, ast.And)
        unanimous = _all([_outcome(part, function, owner, each) for part in test.values])
        return None if unanimous is None else unanimous == (each == wanted)
    me, *others = function.__code__.co_varnames
    for node in ast.walk(test):
        local = isinstance(node, ast.Name) and node.id in others
        mode = isinstance(node, ast.Attribute) and node.attr == "training"
        if local or mode or isinstance(node, ast.Call | ast.NamedExpr):
            return None
    try:
        code = compile(ast.Expression(test), "<condition>", "eval")
        return bool(eval(code, function.__globals__, {me: owner})) == wanted
    except Exception:  # it may rely on an earlier test, or on what a first call sets
        return None


def _all(outcomes: list[bool | None]) -> bool | None:
    return False if False in outcomes else None if None in outcomes else True
