"""Imports go one way, wherever in a file they stand."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "safeq"
# Each may import only those after it.
LAYERS = [
    "__main__",
    "cli",
    "merging.offline",
    "checkpoints",
    "loading",
    "patching",
    "pickles",
    "swapping",
    "merging",
    "repairs",
    "diagnosis",
    "blocks",
    "graphs",
    "dedup",
    "fuse",
    "experts",
    "nn",
    "functional",
    "ops",
    "backends",
    "triton_kernels",
    "weights",
    "configs",
    "options",
    "report",
    "errors",
    "private",
]
# A process that gets its layers from a pickle imports only their classes, which must still merge.
BY_NAME = {("nn.swap", "safeq.swapping")}


def modules():
    """By their names within the package. Its own `__init__` only loads public names lazily."""
    paths = {*PACKAGE.rglob("*.py"), *PACKAGE.glob("triton_kernels/*.py")}
    named = {".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in sorted(paths)}
    return {name.removesuffix(".__init__"): p for name, p in named.items() if name != "__init__"}


def imports():
    """What each module imports of the package, in functions and for annotations too."""
    known, found = modules(), {}
    for name, path in known.items():
        targets = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                targets |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    targets.add(inner if inner.removeprefix("safeq.") in known else node.module)
        found[name] = {t.removeprefix("safeq.") for t in targets if t.startswith("safeq.")}
        found[name] &= known.keys() - {name}
    return found


def rank(module):
    ranks = (i for i, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))
    return next(ranks, None)


def faults():
    graph = imports()
    for name, targets in graph.items():
        if rank(name) is None:
            yield f"{name} is in no layer"
            continue
        for target in sorted(targets):
            if rank(target) is not None and rank(target) < rank(name):
                yield f"{name} imports {target}, which is above it"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a circle: {' <- '.join(error.args[1])}"


def test_imports_go_one_way():
    assert list(faults()) == []


def test_no_other_module_is_imported_by_name():
    found = {
        (name, target)
        for name, path in modules().items()
        for target in re.findall(r'import_module\("(safeq\.[a-z][\w.]*)"', path.read_text())
    }
    assert found == BY_NAME


def test_every_layer_exists():
    assert set(LAYERS) <= {".".join(name.split(".")[:n]) for name in modules() for n in (1, 2)}


def test_only_one_folder_knows_bitsandbytes_classes():
    """The swap-in layers subclass them, and one backend calls its operators."""
    classes = {"Linear4bit", "Linear8bitLt", "Params4bit", "Int8Params", "QuantState"}
    attributes = {
        "quant_state",
        "SCB",
        "CB",
        "absmax",
        "state2",
        "bnb_quantized",
        "has_fp16_weights",
    }
    strays = [
        f"{name}: {word}"
        for name, path in modules().items()
        if not name.startswith("weights.bnb")
        for word in {getattr(node, "attr", None) for node in ast.walk(ast.parse(path.read_text()))}
        if word in attributes or (word in classes and name not in ("nn.linear", "nn.lora"))
    ]
    assert strays == []


@pytest.mark.slow
def test_patch_does_not_import_the_loader():
    script = "import sys, safeq; safeq.patch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "safeq.patching" in loaded
    assert not {"safeq.loading", "safeq.checkpoints", "safeq.merging.offline"} & set(loaded)
