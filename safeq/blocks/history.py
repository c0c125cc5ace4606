"""What earlier steps needed, and what a step of other sizes can need at most."""

import dataclasses
import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

REMEMBERED = 256  # steps
ALIKE = 1.5  # steps whose sizes are within this factor share a measurement


class Stage(NamedTuple):
    """A part of a step: a pass through a stack of blocks, or a call of an embedding or a head.

    Its memory is taken to be any sum of a constant and multiples of its `sizes`.
    """

    kind: Hashable
    sizes: tuple[int, ...]  # the largest of each, if the stage is several calls in a row
    totals: tuple[int, ...]

    def joined(self, other: "Stage") -> "Stage":
        totals = tuple(a + b for a, b in zip(self.totals, other.totals, strict=True))
        return Stage(self.kind, tuple(map(max, self.sizes, other.sizes)), totals)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def stage_of(identity: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Stage:
    """A mask that is there or not, say, chooses other kernels, and so makes another kind."""
    named = [(k, t) for k, value in (*enumerate(args), *kwargs.items()) for t in tensors_in(value)]
    sizes = [max(tensor.numel(), 1) for _, tensor in named]
    # With dedup the first tensor is one row, and only a table of indices has the batch's shape.
    tables = [tensor for _, tensor in named if tensor.ndim == 2 and not tensor.is_floating_point()]
    for tensor in [first for _, first in named[:1]] + tables:
        batch, length = _batch_and_length(tensor)
        sizes += [batch, length**2, batch * length**2]  # attention may grow with the square
    layout = tuple((name, tensor.dtype, tensor.ndim) for name, tensor in named)
    return Stage((identity, torch.is_grad_enabled(), layout), tuple(sizes), tuple(sizes))


def _batch_and_length(tensor: Tensor) -> tuple[int, int]:
    shape = tensor.shape[:-1] if tensor.is_floating_point() else tensor.shape  # less the width
    batch, rest = (shape[0], shape[1:]) if len(shape) > 1 else (1, shape)
    return max(batch, 1), max(math.prod(rest), 1)


def _growth(old: Sequence[Stage], new: Sequence[Stage]) -> float:
    """How many times more memory `new` can need than `old`, which may have gone on further."""
    if len(new) > len(old):
        return math.inf
    growth = 1.0
    for before, now in zip(old, new, strict=False):
        if before.kind != now.kind:
            return math.inf
        pairs = zip(now.sizes + now.totals, before.sizes + before.totals, strict=True)
        growth = max([growth, *(a / b for a, b in pairs)])
    return growth


@dataclasses.dataclass
class _Measured:
    stages: tuple[Stage, ...]
    rise: float


class History:
    """For each step, the most that memory rose between two of the budget's chances to free some."""

    def __init__(self) -> None:
        self._steps: deque[_Measured] = deque(maxlen=REMEMBERED)

    def reserve(self, stages: Sequence[Stage]) -> float:
        """The bytes to leave free in a step that begins so. Infinite if none like it has run."""
        return min((step.rise * growth for step, growth in self._like(stages)), default=math.inf)

    def knows(self, stages: Sequence[Stage], whole: bool = False) -> bool:
        return any(
            growth <= ALIKE
            and _growth(stages, step.stages[: len(stages)]) <= ALIKE
            and not (whole and len(stages) < len(step.stages))
            for step, growth in self._like(stages)
        )

    def add(self, stages: Sequence[Stage], rise: float) -> None:
        """The first measurement of a size stands: a later, lower one may be the data's luck."""
        if not self.knows(stages, whole=True):
            self._steps.append(_Measured(tuple(stages), rise))

    def raise_to(self, stages: Sequence[Stage], rise: float) -> None:
        """Correct every measurement that would have promised less than this step surely took."""
        for step, growth in self._like(stages):
            step.rise = max(step.rise, rise / growth)

    def _like(self, stages: Sequence[Stage]) -> Iterator[tuple[_Measured, float]]:
        for step in self._steps:
            if (growth := _growth(step.stages, stages)) < math.inf:
                yield step, growth
