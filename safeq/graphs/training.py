"""A checkpoint function that replays its block, and falls back on the one that it replaced."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from safeq.graphs import padding
from safeq.graphs.arguments import Arguments
from safeq.graphs.block import BlockGraphs
from safeq.graphs.cache import GraphCache
from safeq.graphs.ledger import Ledger, NotReplayable
from safeq.graphs.state import surroundings
from safeq.graphs.workspace import Workspace
from safeq.private import NO_GRAPHS, obstacle
from safeq.private.transformers import CHECKPOINT_FUNCTION

# From this many values in the hidden states (4,096 tokens of an 8B model) the GPU is the
# bottleneck, and a graph would only add padding and hold memory.
GPU_BOUND = 2**24
_ORDINARY_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}


class Training:
    """What the blocks of one model share."""

    def __init__(self) -> None:
        self.ledger = Ledger("training", "block call", "block call")
        self.workspaces: dict[torch.device, Workspace] = {}

    def __getstate__(self) -> None:
        """A copy of the model captures its own graphs."""

    def workspace(self, device: torch.device) -> Workspace:
        if device not in self.workspaces:
            self.workspaces[device] = Workspace(device)
        return self.workspaces[device]


class ReplayedCheckpoint:
    """Stands in for a block's checkpoint function."""

    def __init__(self, block: nn.Module, training: Training) -> None:
        self.block, self.training = block, training
        self.original: Callable[..., Any] = checkpoint
        self._cache: _BlockCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": None}

    def attach(self) -> None:
        """Take the place again after `gradient_checkpointing_enable`, which Trainer calls."""
        attributes = vars(self.block)
        current = attributes.get(CHECKPOINT_FUNCTION, self)
        if current is not self:
            self.original = current
            attributes[CHECKPOINT_FUNCTION] = self

    def free(self) -> None:
        self._cache = None

    def detach(self) -> None:
        self.free()
        if vars(self.block).get(CHECKPOINT_FUNCTION) is self:
            vars(self.block)[CHECKPOINT_FUNCTION] = self.original

    def __call__(self, call: Any, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.original(call, *args, **options)
        ledger = self.training.ledger
        try:
            self._require_ordinary(call, options)
            if self._cache is None:
                self._cache = _BlockCache(self.block, self.training)
            output = self._cache.replay(call, args)
        except NotReplayable as reason:
            ledger.eager[str(reason)] += 1
        else:
            ledger.replayed += 1
            return output
        return self.original(call, *args, **options)

    def _require_ordinary(self, call: Any, options: dict[str, Any]) -> None:
        if reason := obstacle(NO_GRAPHS):
            raise NotReplayable(reason)
        function = getattr(self.original, "func", self.original)
        chosen = getattr(self.original, "keywords", {}).keys() | options.keys()
        if function is not checkpoint or not chosen <= _ORDINARY_OPTIONS:
            raise NotReplayable("checkpointing is selective, offloaded or a custom function")
        # transformers binds the block to `__call__`, or later passes it first to `forward`.
        if not isinstance(call, functools.partial) or self.block is not (
            call.args[0] if call.args else getattr(call.func, "__self__", None)
        ):
            raise NotReplayable("the block is a DataParallel replica, or checkpoints only a part")


class _BlockCache:
    def __init__(self, block: nn.Module, training: Training) -> None:
        self.training = training
        self.captured: GraphCache[BlockGraphs] = GraphCache(block, training.ledger)
        self.names = [
            parameter.name
            for parameter in inspect.signature(block.forward).parameters.values()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        self.pads: bool | None = None  # until a padded call has been tested

    def replay(self, call: functools.partial[Any], args: tuple[Any, ...]) -> Any:
        arguments = Arguments(call, args, self.names, pad=self.pads is not False)
        x, reader = arguments.x, self.captured.reader
        if x.numel() >= GPU_BOUND:
            raise NotReplayable("the batch is large enough to keep the GPU busy without graphs")
        workspace = self.training.workspace(x.device)
        with workspace.lock:
            state = reader.state()
            key = surroundings(x.device), arguments.key
            graphs = self.captured.fetch(
                state, key, lambda guarded: BlockGraphs(reader, arguments, workspace, guarded)
            )
            if arguments.length != x.shape[1]:
                if graphs.hides_padding is None:
                    generator, block = workspace.recorder.generator, reader.root
                    graphs.hides_padding = padding.is_invisible(graphs, arguments, generator, block)
                self.pads = graphs.hides_padding
                if not self.pads:  # every length gets its own graphs from now on
                    return self.replay(call, args)
            parameters = map(reader.parameters.__getitem__, graphs.trained)
            plan = graphs, arguments.extras, reader, state.weights
            return graphs.output(_Replay.apply(plan, x, *parameters))


class _Replay(torch.autograd.Function):
    """Saves the block's input alone, as a checkpoint does."""

    @staticmethod
    def forward(ctx: Any, plan: tuple[Any, ...], x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        graphs, extras = plan[:2]
        ctx.plan, ctx.random_state = plan, graphs.random_state()
        ctx.save_for_backward(x)
        return graphs.forward(x, extras)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        graphs, extras, reader, weights = ctx.plan
        if reader.weights() != weights:
            raise RuntimeError(
                f"A {type(reader.root).__name__}'s weights were moved, or its adapters or dropout "
                "switched, between the forward and the backward pass. A checkpointed block is "
                "computed again for its gradients, so call backward() before making the change."
            )
        dx, gradients = graphs.backward(*ctx.saved_tensors, extras, dy, ctx.random_state)
        return None, dx, *gradients
