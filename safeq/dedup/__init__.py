"""Computing each distinct token of a batch once."""

from collections.abc import Iterable

from torch import nn

from safeq.nn.optimization import Method, Stacks


class Dedup:
    def __init__(self, model: nn.Module, stacks: Stacks) -> None:
        self._model, self._stacks = model, stacks

    def methods(self) -> Iterable[Method]:
        return ()

    def describe(self) -> Iterable[str]:
        return ()
