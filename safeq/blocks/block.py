"""The wrapper of one block, and the order in which a call passes through its features.

1. The memory budget decides whether the call may save its activations.
2. A CUDA graph replays the call, if it can.
3. If not, the user's checkpoint function runs the block.
"""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from safeq.backends.memory import Unmetered
from safeq.blocks.activations import SavedActivations, saving
from safeq.blocks.budget import Budget, RecomputeCounts, TrainingStep
from safeq.graphs.cache import NotYet, ReplayCounts
from safeq.graphs.capture import NotReplayable
from safeq.graphs.training import TrainingGraphs
from safeq.nn.hooks import Attached
from safeq.nn.libraries import defining_module
from safeq.private.torch import saved_tensor_hooks
from safeq.private.transformers import CHECKPOINT_FUNCTION

_ORDINARY_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}
# Trainers that wrap torch's checkpoint, only to choose its kind or to pass over frozen blocks.
_TRAINERS = ("llamafactory.model.model_utils.checkpointing", "swift.trainers.mixin")


@dataclasses.dataclass
class Counters:
    """How a model's calls have run, for the report."""

    training: ReplayCounts = dataclasses.field(default_factory=ReplayCounts)
    generation: ReplayCounts = dataclasses.field(default_factory=ReplayCounts)
    memory: RecomputeCounts = dataclasses.field(default_factory=RecomputeCounts)


@dataclasses.dataclass
class Features:
    """What the blocks of one model share. A feature that is off is None."""

    counters: Counters = dataclasses.field(default_factory=Counters)
    budget: Budget | None = None
    graphs: TrainingGraphs | None = None


class BlockWrapper(Attached):
    """Takes the place of a block's checkpoint function. Without checkpointing, see `forward`."""

    def __init__(self, stack: list[nn.Module], index: int, features: Features) -> None:
        self.block, self._stack, self._index, self._features = stack[index], stack, index, features

    def attach(self) -> None:
        """Take the place again after `gradient_checkpointing_enable`, which Trainer calls."""
        attributes = vars(self.block)
        function = attributes.get(CHECKPOINT_FUNCTION, self)
        if function is not self and function is not call_directly:
            self.previous, attributes[CHECKPOINT_FUNCTION] = function, self

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.previous], 0)  # a copy gets the user's function back

    @property
    def keywords(self) -> dict[str, Any]:
        """The options that checkpointing was enabled with, as a `partial` shows them."""
        return getattr(_unwrapped(self.previous), "keywords", {})

    def __call__(self, call: Any, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.previous(call, *args, **options)
        unsupported = self._unsupported(call, options)
        step = self._budgeted_step(call, args, unsupported)
        saved = step.before_block() if step else None
        output = self._replay(call, args, unsupported, checkpointed=True, saved=saved)
        if output is None:
            function = saving(self.block, call, saved) if saved and saved.kept else call
            output = self.previous(function, *args, **options)
        if step and saved:
            step.after_block(saved)
            self._features.counters.memory.follow(step, saved, output)
        return output

    def forward(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In place of the block's own, for a call that is not checkpointed."""
        block = self.block
        if block.gradient_checkpointing or not (block.training and torch.is_grad_enabled()):
            return stock(*args, **kwargs)
        # A checkpoint around the block would run it again, eagerly, and find other tensors saved.
        hooked = saved_tensor_hooks() and "hooks on saved tensors checkpoint or offload the block"
        output = self._replay(partial(stock, **kwargs), args, hooked, checkpointed=False)
        return stock(*args, **kwargs) if output is None else output

    def _budgeted_step(
        self, call: Any, args: tuple[Any, ...], unsupported: str | None
    ) -> TrainingStep | None:
        if (budget := self._features.budget) is None:
            return None
        try:
            if unsupported:
                raise Unmetered(unsupported)
            return budget.step_for(self._stack, self._index, args, call.keywords)
        except Unmetered as reason:
            self._features.counters.memory.refused[str(reason)] += 1
            return None

    def _replay(
        self, call: Any, args: tuple[Any, ...], unsupported: str | None, checkpointed: bool,
        saved: SavedActivations | None = None,
    ) -> Any:  # fmt: skip
        """The block's output, or None if it has to run eagerly."""
        if (graphs := self._features.graphs) is None or graphs.is_idle:
            return None
        counts = self._features.counters.training
        try:
            if unsupported:
                raise NotReplayable(unsupported)
            output = graphs.replay(self.block, call, args, checkpointed, saved)
        except NotYet:
            counts.waited += 1
            return None
        except NotReplayable as reason:
            counts.eager[str(reason)] += 1
            return None
        counts.replayed += 1
        return output

    def _unsupported(self, call: Any, options: dict[str, Any]) -> str | None:
        """Why this call is not torch's plain checkpoint of the whole block, if it is not."""
        if not (is_ordinary(self.previous) and options.keys() <= _ORDINARY_OPTIONS):
            return "checkpointing is selective, offloaded or a custom function"
        # transformers binds the block to `__call__`, or later passes it first to `forward`.
        if not isinstance(call, partial) or self.block is not (
            call.args[0] if call.args else getattr(call.func, "__self__", None)
        ):
            return "the block is a DataParallel replica, or checkpoints only a part"
        return None


def call_directly(call: Any, *args: Any, **options: Any) -> Any:
    """A checkpoint function that recomputes nothing, and that no wrapper replaces."""
    return call(*args, **options)


def checkpoint_options(block: nn.Module) -> dict[str, Any]:
    """The options that the block's checkpointing was enabled with."""
    return getattr(_unwrapped(vars(block)[CHECKPOINT_FUNCTION]), "keywords", {})


def is_ordinary(function: Any) -> bool:
    """Whether a checkpoint function is torch's own, neither selective nor offloaded."""
    chosen = _unwrapped(function)
    return (
        _unwrapped(getattr(chosen, "func", chosen)) is checkpoint
        and getattr(chosen, "keywords", {}).keys() <= _ORDINARY_OPTIONS
    )


def _unwrapped(function: Any) -> Any:
    while isinstance(function, Attached):
        function = function.previous
    while defining_module(function) in _TRAINERS:
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    return function


# One of the trainers replaces it for everybody.
checkpoint = _unwrapped(torch.utils.checkpoint.checkpoint)
