"""Reads the wrappers that the pickles of 0.2.0 and 0.4.0 hold, as the options that they stood for.

`safeq.pickles` maps their classes to these. An object gets its attributes late in the loading, so
nothing here looks at them before the model is used.
"""

import operator
from typing import Any

from torch import nn

from safeq.blocks.model import SavedOptions
from safeq.nn.hooks import Attached
from safeq.private.transformers import PREPARE_CACHE, STOPPING_CRITERIA


class _Method(SavedOptions):
    """A wrapper's bound method, as a module's pre-hook or as its attribute of that `name`."""

    def __init__(self, wrapper: Any, name: str | None = None) -> None:
        self._wrapper, self.name = wrapper, name

    def origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        return self._wrapper.origin()

    @property
    def module(self) -> Any:  # type: ignore[override]
        return self._wrapper.module

    @property
    def previous(self) -> Any:  # type: ignore[override]
        return self._wrapper.replaced(self.name) if self.name else None


def _method(name: str | None = None) -> property:
    return property(lambda wrapper: _Method(wrapper, name))


class Installation(SavedOptions):
    """The graphs or the budget of a model. That of a copied part has no attributes."""

    begin_pass = announce = _method()
    # It stands in a `partial` with a stack, as that stack's `_apply`.
    move = SavedOptions(None, {}, nn.Module, "_apply", nn.Module._apply)

    def origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        hosts, options = list(vars(self).get("_hosts", ())), {}
        for attributes in map(vars, hosts):
            if "_safeq_graphs" in attributes:
                options["graphs"] = True
            if "_safeq_memory" in attributes:
                options["memory"] = attributes["_safeq_memory"].share
        return hosts, options

    @classmethod
    def blank_part(cls, kind: str) -> Any:
        return {"training": Training, "checkpoint": Checkpoint, "generation": Generation}[kind]()


class Training:
    """It held nothing."""


class Checkpoint(Attached):
    """A block's checkpoint function, in front of the `original`."""

    forward = _method("forward")
    module = property(operator.attrgetter("block"))
    previous = property(operator.attrgetter("original"))

    def origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        return [], {}

    def replaced(self, name: str) -> Any:
        return vars(self).get("_own_forward")

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.previous(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.previous], 0)


class Generation:
    """Four methods of a generating model."""

    generate, step = _method("generate"), _method("__call__")
    prepare_cache = _method(PREPARE_CACHE)
    stopping_criteria = _method(STOPPING_CRITERIA)
    module: Any = property(operator.attrgetter("model"))

    def origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        graphs = vars(self.module).get("_safeq_graphs")
        return ([], {}) if graphs is None else graphs.origin()

    def replaced(self, name: str) -> Any:
        return vars(self)["_previous"].get(name)
