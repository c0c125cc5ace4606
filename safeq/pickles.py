"""Lets the whole-model pickles of earlier releases find what has moved since.

A pickle names a class by its module, which `torch.load` imports. So `import safeq` registers a
finder that answers for the modules in `MOVED`, whether they still exist or not.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The name that a pickle holds, and the name today, both within the package.
MOVED = {
    "graphs.Graphs": "blocks.pickled.Installation",  # as pickled
    "graphs.generation.Generation": "blocks.pickled.Generation",  # as pickled
    "graphs.installation.Graphs": "blocks.pickled.Installation",  # as pickled
    "graphs.training.ReplayedCheckpoint": "blocks.pickled.Checkpoint",  # as pickled
    "graphs.training.Training": "blocks.pickled.Training",  # as pickled
    "memory.Budget": "blocks.pickled.Installation",  # as pickled
    "memory.BudgetedCheckpoint": "blocks.pickled.Checkpoint",  # as pickled
    "merging.LoraModel": "nn.LoraModel",  # as pickled
    "nn.base.Linear4bit": "nn.Linear4bit",  # as pickled
    "nn.base.Linear8bitLt": "nn.Linear8bitLt",  # as pickled
    "nn.base.LinearFP4": "nn.LinearFP4",  # as pickled
    "nn.base.LinearNF4": "nn.LinearNF4",  # as pickled
    "nn.terms.Merged": "nn.merged.Merged",  # as pickled
    "weights.fields.Sample": "weights.bnb.checks.Sample",  # as pickled
    "weights.quantized.QuantizedWeight": "weights.QuantizedWeight",  # as pickled
    "weights.watch.Watch": "weights.bnb.tracking.Watch",  # as pickled
}

_OLD_NAMES = [["safeq", *name.split(".")] for name in MOVED]
_OLD_MODULES = {".".join(parts[:end]) for parts in _OLD_NAMES for end in range(2, len(parts))}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _OLD_MODULES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:  # an upgrade can leave an empty folder behind
            spec = ModuleSpec(name, None, is_package=True)
        loader: Any = _Loader(spec.loader)
        spec.loader = loader
        return spec


class _Loader:
    """Loads the module, if it still exists, with a `__getattr__` for its old names."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def moved(name: str) -> Any:
            if (today := MOVED.get(f"{module.__name__}.{name}".removeprefix("safeq."))) is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, _, name = today.rpartition(".")
            return getattr(import_module(f"safeq.{home}"), name)

        vars(module)["__getattr__"] = moved
        if self._loader is not None:
            self._loader.exec_module(module)


def register() -> None:
    sys.meta_path.insert(0, _Finder())
