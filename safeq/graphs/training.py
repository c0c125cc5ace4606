"""Replaying a model's blocks in training, each call as one node of autograd's graph."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from safeq.graphs import auto
from safeq.graphs.arguments import Arguments, Extra, Signature
from safeq.graphs.block import BlockGraphs, padding_is_invisible
from safeq.graphs.cache import GraphCache, ReplayCounts
from safeq.graphs.capture import NotReplayable
from safeq.graphs.key import Places, StateReader, surroundings
from safeq.graphs.workspace import Overhead, Workspace

# From this many values in the hidden states (4,096 tokens of an 8B model) the GPU is the
# bottleneck, and a graph would only add padding and hold memory.
GPU_BOUND = 2**24
_GPU_IS_BUSY = "the batch is large enough to keep the GPU busy without graphs"


class Saved(Protocol):
    """The memory budget's hold on a call's activations, which it may drop at any time."""

    kept: bool

    def hold(self, value: Any) -> Any:
        """An object whose `take()` returns the value, or None once it has been dropped."""


class TrainingGraphs:
    """The graphs of one model's blocks, and what they share. `checkpoint` is torch's own."""

    def __init__(
        self, counts: ReplayCounts, checkpoint: Callable[..., Any], room: auto.Room, is_auto: bool
    ) -> None:
        self._counts, self._checkpoint, self.room = counts, checkpoint, room
        self.is_auto = is_auto  # replay only where that pays and is safe
        self.is_idle = False  # in this pass, and then it counts no call
        self._cost = auto.BLOCK_CALLS if is_auto else 0
        self.free()
        self.begin_pass()

    def free(self) -> None:
        self.blocks: dict[nn.Module, _BlockCache] = {}
        self.workspaces: dict[torch.device, Workspace] = {}

    def make_room(self) -> None:
        """Under "auto", free the graphs, and wait longer before capturing them again."""
        if self.is_auto and self.workspaces:
            self.free()
            self._cost *= 2

    def begin_pass(self) -> None:
        current = self.room.current
        self._overheads: dict[torch.device, Overhead]
        self._overheads = defaultdict(partial(Overhead, current.uncheckpointed, current.vocabulary))
        for workspace in self.workspaces.values():
            workspace.begin_pass()

    def replay(
        self, block: nn.Module, call: partial[Any], args: tuple[Any, ...], checkpointed: bool,
        saved: Saved | None,
    ) -> Any:  # fmt: skip
        """The block's output. Raises `NotReplayable` if the call has to run eagerly."""
        if block not in self.blocks:
            trainable = sum(p.nbytes for p in block.parameters() if p.requires_grad)
            captured: GraphCache[BlockGraphs] = GraphCache(block, self._counts, self._cost)
            self.blocks[block] = _BlockCache(captured, Signature.of(block), trainable)
        cache, counts = self.blocks[block], self._counts
        arguments = Arguments(call, args, cache.signature, pad=cache.pads)
        x, reader = arguments.x, cache.captured.reader
        if x.numel() >= GPU_BOUND:
            raise NotReplayable(_GPU_IS_BUSY)
        if self.is_auto:
            self._require_gain_and_room(arguments, cache.trainable)
        cache.captured.count(arguments.key)
        state = reader.state()
        # Under a budget, one pair of graphs serves whether the activations stay or not.
        keeps = saved is not None or not checkpointed
        key = surroundings(x.device), arguments.key, keeps
        if self.is_auto:
            cache.captured.has(state, key)
        if x.device not in self.workspaces:
            self.workspaces[x.device] = Workspace(x.device)
        workspace = self.workspaces[x.device]
        with workspace.lock:
            capture = partial(BlockGraphs, reader, arguments, workspace, keeps, self._checkpoint)
            captures = counts.captured
            graphs = cache.captured.fetch(state, key, capture)
            if arguments.length != x.shape[1]:
                if graphs.hides_padding is None:
                    generator = workspace.recorder.generator
                    graphs.hides_padding = padding_is_invisible(graphs, arguments, generator, block)
                if not graphs.hides_padding:
                    cache.pads = False
                    return self.replay(block, call, args, checkpointed, saved)
            keep = saved is not None and saved.kept
            if not checkpointed and self.is_auto:
                keep = True
            elif not checkpointed:
                # The later blocks' captures and checks will need room too.
                shared = math.inf if counts.captured > captures else workspace.nbytes
                sizes = graphs.length, graphs.activation_bytes, shared
                keep = self._overheads[x.device].lets_keep(x, *sizes)
                counts.recomputed += not keep
            found = state.weights, reader.places()
            replayed = ReplayedCall(graphs, reader, *found, checkpointed, keep, saved)
            return _replay(replayed, arguments)

    def _require_gain_and_room(self, arguments: Arguments, trainable: int) -> None:
        (batch, length, width), device = arguments.x.shape, arguments.x.device
        if not arguments.x.is_cuda:
            raise NotReplayable("the block is not on a CUDA device")
        padded = batch * arguments.length
        if not auto.waits_for_the_host(device, padded, width):
            raise NotReplayable(_GPU_IS_BUSY)
        needed = self.room.current.graph_bytes(batch * length, padded, width, trainable)
        if self.room.spare(device) < needed:
            raise NotReplayable(auto.SCARCE)


@dataclasses.dataclass
class _BlockCache:
    captured: GraphCache[BlockGraphs]
    signature: Signature
    trainable: int  # bytes
    pads: bool = True  # once the block has seen its padding, every length gets its own graphs


class ReplayedCall(NamedTuple):
    graphs: BlockGraphs
    reader: StateReader
    weights: Hashable  # as the forward pass found them
    places: Places  # likewise
    checkpointed: bool
    keep: bool  # the activations
    budgeted: Saved | None  # the memory budget's, which may drop the activations


def _replay(call: ReplayedCall, arguments: Arguments) -> Any:
    graphs = call.graphs
    inputs = [arguments.x, *(extra.tensor for extra in arguments.extras)]
    leaves = [inputs[index] for index in graphs.differentiated]
    leaves += map(call.reader.parameters.__getitem__, graphs.trained)
    output, writes = graphs.output(_Replay.apply((call, arguments), *leaves))
    arguments.deliver(writes)
    return output


class _Replay(torch.autograd.Function):
    """Saves the block's inputs, as a checkpoint does, and its activations if it keeps them."""

    @staticmethod
    def forward(
        ctx: Any, pair: tuple[ReplayedCall, Arguments], *leaves: Tensor
    ) -> tuple[Tensor, ...]:
        call, arguments = pair
        graphs, x, extras = call.graphs, arguments.x, arguments.extras
        ctx.call, ctx.random_state = call, graphs.random_state()
        results, activations = graphs.forward(x, extras, call.keep)

        # Masks and positions serve every block, so offloading hooks had better not see them.
        ctx.extras = [(e.role, e.dims) if e.tensor.requires_grad else e for e in extras]
        saved: list[Any] = [x, *(extra.tensor for extra in extras if extra.tensor.requires_grad)]
        if call.budgeted:
            ctx.held = call.budgeted.hold(activations)
        elif not call.checkpointed:  # with the parameters, so that autograd notices an update
            saved += [*leaves[len(graphs.differentiated) :], activations]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        pairs = zip(results, graphs.results, strict=True)
        ctx.mark_non_differentiable(*(tensor for tensor, r in pairs if r.gradient is None))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, list(ctx.saved_tensors)
        x = saved.pop(0)
        extras = [e if type(e) is Extra else Extra(e[0], saved.pop(0), e[1]) for e in ctx.extras]
        activations = ctx.held.take() if call.budgeted else saved.pop() if saved else None
        # A replay computes what the forward pass did. The block itself may have changed in any way.
        may_differ = torch.is_grad_enabled() or (
            activations is None and not call.places.are_unchanged()
        )
        if may_differ and call.reader.weights() != call.weights:
            raise RuntimeError(
                f"A {type(call.reader.root).__name__}'s weights were moved, or its adapters or "
                "dropout switched, between the forward and the backward pass. The block is "
                "computed again for its gradients, so call backward() before making the change."
            )
        if torch.is_grad_enabled():
            return None, *_differentiable(call, x, extras, dys, ctx.random_state)
        dxs, gradients = call.graphs.backward(x, extras, dys, ctx.random_state, activations)
        return None, *dxs, *gradients


def _differentiable(
    call: ReplayedCall,
    x: Tensor,
    extras: Sequence[Extra],
    dys: Sequence[Tensor | None],
    random_state: Any,
) -> Sequence[Tensor | None]:
    """For `create_graph=True`: a replay leaves nothing that autograd could differentiate again."""
    graphs = call.graphs
    # As views, the inputs end the search for gradients even where one was computed from another.
    extras = [Extra(e.role, e.tensor.view_as(e.tensor), e.dims) for e in extras]
    inputs = [x.view_as(x), *(extra.tensor for extra in extras)]
    with graphs.drawing_from(random_state), torch.autocast(x.device.type, *graphs.autocast):
        results = graphs.run_eagerly(inputs[0], extras)
    leaves = [inputs[index] for index in graphs.differentiated]
    leaves += map(call.reader.parameters.__getitem__, graphs.trained)
    used = [(y, dy) for y, dy in zip(results, dys, strict=True) if dy is not None]
    ys, given = zip(*used, strict=True)
    return torch.autograd.grad(ys, leaves, given, create_graph=True, allow_unused=True)
