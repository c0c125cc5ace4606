"""Other libraries' private names stay in safeq/private, or are declared there."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import safeq

PACKAGE = Path(safeq.__file__).parent
LIBRARIES = [path.stem for path in (PACKAGE / "private").glob("[a-z]*.py")]
DECLARED = {
    name
    for library in LIBRARIES
    for name in importlib.import_module(f"safeq.private.{library}").IN_PLACE
}
THEIRS = {*LIBRARIES, "bitsandbytes"}
FILES = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "private"]
PRIVATE = re.compile(r"_(?!\w*__$)_?[A-Za-z]\w*")
PYTHONS = {"_replace", "_asdict", "_fields", "_abc_"}  # of named tuples and abstract classes
OWN_IN_STRINGS = {
    "_safeq_watch",
    "_safeq_wrapper",
    "_safeq_graphs",
    "_safeq_memory",
    "_copied",
    "_hash",
    "_stacks",
    "_own_forward",
    "_previous",
}
NOT_NAMES = {"_A", "_B", "_like"}  # the ends of peft's keys, and of torch's functions


def defined(tree):
    """A module's own classes, and their methods, fields and attributes."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr
            case ast.ClassDef():
                yield node.name
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef):
                yield member.name
            elif isinstance(member, ast.AnnAssign):
                yield ast.unparse(member.target)


def used(tree):
    """Attributes, imports, keywords, and strings such as `getattr` and `vars` take."""
    fragments = {v for n in ast.walk(tree) if isinstance(n, ast.JoinedStr) for v in n.values}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                paths = [name]
            case ast.Constant(value=str(text)) if node not in fragments:
                paths = [text]
            case ast.Import(names=aliases):
                paths = [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases):
                paths = [f"{module}.{alias.name}" for alias in aliases]
            case _:
                continue
        for path in paths:
            if re.fullmatch(r"[\w.]+", path) and not path.startswith("safeq."):
                yield from filter(PRIVATE.fullmatch, path.split("."))


def undeclared(source, own=()):
    tree = ast.parse(source)
    allowed = DECLARED | PYTHONS | OWN_IN_STRINGS | NOT_NAMES | {*own, *defined(tree)}
    return set(used(tree)) - allowed


def test_no_private_name_is_used_outside_the_fence():
    own = {"_merged_on", "_install", "_hosts"}  # what a subclass in another module uses
    found = {str(path.relative_to(PACKAGE)): undeclared(path.read_text(), own) for path in FILES}
    assert len(found) > 100
    assert not {path: names for path, names in found.items() if names}


@pytest.mark.parametrize(
    "source",
    [
        "torch._secret.call()",
        "import torch.utils._secret",
        "from torch._secret import call",
        "from peft.utils import _secret",
        "getattr(model, '_secret', None)",
        "vars(model)['_secret'] = 1",
        "model._secret = 1",
        "load(_secret=True)",
        "class Layer(Stock):\n def forward(self): self._secret()",
    ],
)
def test_the_scan_sees(source):
    assert undeclared(source) == {"_secret"}


def test_every_private_method_that_is_overridden_is_declared():
    overridden = set()
    for path in FILES:
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        if "triton" in parts or "\nclass " not in path.read_text():
            continue
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        for cls in filter(inspect.isclass, vars(module).values()):
            ours = [base for base in cls.__mro__ if base.__module__.startswith("safeq.")]
            theirs = [base for base in cls.__mro__ if base.__module__.split(".")[0] in THEIRS]
            members = {name for base in ours for name in vars(base) if PRIVATE.fullmatch(name)}
            overridden |= {name for name in members if any(name in vars(b) for b in theirs)}
    by_metaclasses = {"_abc_impl", "_backward_cls"}
    assert {"_apply", "_dequantize"} <= overridden <= DECLARED | by_metaclasses
