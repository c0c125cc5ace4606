"""A stand-in that replays its block, checkpointed or not, and falls back on the eager call."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from safeq.blocks import StandIn
from safeq.graphs import function, padding
from safeq.graphs.arguments import Arguments, Signature
from safeq.graphs.block import BlockGraphs
from safeq.graphs.cache import GraphCache
from safeq.graphs.ledger import Ledger, NotReplayable
from safeq.graphs.overhead import Overhead
from safeq.graphs.state import surroundings
from safeq.graphs.workspace import Workspace
from safeq.memory.keeping import Stash
from safeq.private import NO_GRAPHS, obstacle
from safeq.private.torch import saved_tensor_hooks

# From this many values in the hidden states (4,096 tokens of an 8B model) the GPU is the
# bottleneck, and a graph would only add padding and hold memory.
GPU_BOUND = 2**24


class Training:
    """What the blocks of one model share."""

    def __init__(self) -> None:
        self.ledger = Ledger("training", "block call", "block call")
        self.workspaces: dict[torch.device, Workspace] = {}
        self.begin_pass(blocks=0, vocabulary=0)

    def __getstate__(self) -> None:
        """A copy of the model captures its own graphs."""

    def begin_pass(self, blocks: int, vocabulary: int) -> None:
        self.overheads: dict[torch.device, Overhead]
        self.overheads = defaultdict(partial(Overhead, blocks, vocabulary))
        for workspace in self.workspaces.values():
            workspace.begin_pass()

    def workspace(self, device: torch.device) -> Workspace:
        if device not in self.workspaces:
            self.workspaces[device] = Workspace(device)
        return self.workspaces[device]


class ReplayedCheckpoint(StandIn):
    """Stands in for a block's checkpoint function, or without checkpointing for its `forward`."""

    DEPTH = 1
    _own_forward: Callable[..., Any] | None = None  # such as accelerate sets on the instance

    def __init__(self, block: nn.Module, training: Training) -> None:
        super().__init__(block)
        self.training = training
        self._cache: _BlockCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": None}

    def free(self) -> None:
        self._cache = None

    def detach(self) -> None:
        self.free()
        self._give_back_forward()
        super().detach()

    def __call__(self, call: Any, *args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.original(call, *args, **options)
        eagerly = partial(self.original, call, *args, **options)
        return self.replay(call, args, eagerly, refusal=self.unusual(call, options))

    def borrow_forward(self) -> None:
        """For one call, so that generation, compilers and DataParallel find the block as it was."""
        attributes = vars(self.block)
        if attributes.get("forward") != self.forward:
            self._own_forward, attributes["forward"] = attributes.get("forward"), self.forward

    def _give_back_forward(self) -> None:
        attributes = vars(self.block)
        if attributes.get("forward") == self.forward:
            if self._own_forward is None:
                del attributes["forward"]
            else:
                attributes["forward"] = self._own_forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        block = self.block
        stock = self._own_forward or partial(type(block).forward, block)
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        self._give_back_forward()
        if block.gradient_checkpointing or not (block.training and torch.is_grad_enabled()):
            return stock(*args, **kwargs)
        # A checkpoint around the block would run it again, eagerly, and find other tensors saved.
        refusal = saved_tensor_hooks() and "hooks on saved tensors checkpoint or offload the block"
        call = partial(stock, **kwargs)
        return self.replay(call, args, partial(call, *args), checkpointed=False, refusal=refusal)

    def replay(
        self, call: partial[Any], args: tuple[Any, ...], eagerly: Callable[[], Any],
        stash: Stash | None = None, *, checkpointed: bool = True, refusal: str | None = None,
    ) -> Any:  # fmt: skip
        ledger = self.training.ledger
        try:
            if refusal := obstacle(NO_GRAPHS) or refusal:
                raise NotReplayable(refusal)
            if self._cache is None:
                self._cache = _BlockCache(self.block, self.training)
            output = self._cache.replay(call, args, checkpointed, stash)
        except NotReplayable as reason:
            ledger.eager[str(reason)] += 1
        else:
            ledger.replayed += 1
            return output
        return eagerly()


class _BlockCache:
    def __init__(self, block: nn.Module, training: Training) -> None:
        self.training = training
        self.captured: GraphCache[BlockGraphs] = GraphCache(block, training.ledger)
        self.signature = Signature.of(block)
        self.pads: bool | None = None  # until a padded call has been tested

    def replay(
        self, call: partial[Any], args: tuple[Any, ...], checkpointed: bool, stash: Stash | None
    ) -> Any:
        arguments = Arguments(call, args, self.signature, pad=self.pads is not False)
        x, reader = arguments.x, self.captured.reader
        if x.numel() >= GPU_BOUND:
            raise NotReplayable("the batch is large enough to keep the GPU busy without graphs")
        workspace = self.training.workspace(x.device)
        # Under a budget, one pair of graphs serves whether the activations stay or not.
        keeps = stash is not None or not checkpointed
        with workspace.lock:
            state = reader.state()
            key = surroundings(x.device), arguments.key, keeps
            capture = partial(BlockGraphs, reader, arguments, workspace, keeps)
            captures = self.training.ledger.captured
            graphs = self.captured.fetch(state, key, capture)
            if arguments.length != x.shape[1]:
                if graphs.hides_padding is None:
                    generator, block = workspace.recorder.generator, reader.root
                    graphs.hides_padding = padding.is_invisible(graphs, arguments, generator, block)
                self.pads = graphs.hides_padding
                if not self.pads:  # every length gets its own graphs from now on
                    return self.replay(call, args, checkpointed, stash)
            keep = stash is not None and stash.kept
            if not checkpointed:
                # The later blocks' captures and checks will need room too.
                shared = math.inf if self.training.ledger.captured > captures else workspace.nbytes
                sizes = graphs.length, graphs.activation_bytes, shared
                keep = self.training.overheads[x.device].lets_keep(x, *sizes)
                self.training.ledger.recomputed += not keep
            plan = function.Plan(graphs, reader, state.weights, checkpointed, keep, stash)
            return function.replay(plan, arguments)
