"""A replayed block as one node of autograd's graph."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeq.graphs.arguments import Arguments, Extra
from safeq.graphs.block import BlockGraphs
from safeq.graphs.state import StateReader
from safeq.memory.keeping import Stash


class Plan(NamedTuple):
    graphs: BlockGraphs
    reader: StateReader
    weights: Hashable  # as the forward pass found them
    checkpointed: bool
    keep: bool  # the activations
    stash: Stash | None  # the memory budget's, which may drop the activations


def replay(plan: Plan, arguments: Arguments) -> Any:
    graphs = plan.graphs
    inputs = [arguments.x, *(extra.tensor for extra in arguments.extras)]
    leaves = [inputs[index] for index in graphs.differentiated]
    leaves += map(plan.reader.parameters.__getitem__, graphs.trained)
    output, writes = graphs.output(_Replay.apply((plan, arguments), *leaves))
    arguments.deliver(writes)
    return output


class _Replay(torch.autograd.Function):
    """Saves the block's inputs, as a checkpoint does, and its activations if it keeps them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, Arguments], *leaves: Tensor) -> tuple[Tensor, ...]:
        plan, arguments = call
        graphs, stash, x, extras = plan.graphs, plan.stash, arguments.x, arguments.extras
        ctx.plan, ctx.random_state = plan, graphs.random_state()
        results, activations = graphs.forward(x, extras, plan.keep)

        # Masks and positions serve every block, so offloading hooks had better not see them.
        ctx.extras = [(e.role, e.dims) if e.tensor.requires_grad else e for e in extras]
        saved: list[Tensor | None] = [
            x,
            *(extra.tensor for extra in extras if extra.tensor.requires_grad),
        ]
        if stash:
            ctx.slot = stash.hold(activations)
        elif not plan.checkpointed:  # with the parameters, so that autograd notices an update
            saved += [*leaves[len(graphs.differentiated) :], activations]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        pairs = zip(results, graphs.results, strict=True)
        ctx.mark_non_differentiable(*(tensor for tensor, r in pairs if r.gradient is None))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, saved = ctx.plan, list(ctx.saved_tensors)
        x = saved.pop(0)
        extras = [e if type(e) is Extra else Extra(e[0], saved.pop(0), e[1]) for e in ctx.extras]
        activations = ctx.slot.take() if plan.stash else saved.pop() if saved else None
        recomputes = activations is None or torch.is_grad_enabled()
        if recomputes and plan.reader.weights() != plan.weights:
            raise RuntimeError(
                f"A {type(plan.reader.root).__name__}'s weights were moved, or its adapters or "
                "dropout switched, between the forward and the backward pass. The block is "
                "computed again for its gradients, so call backward() before making the change."
            )
        if torch.is_grad_enabled():
            return None, *_differentiable(plan, x, extras, dys, ctx.random_state)
        dxs, gradients = plan.graphs.backward(x, extras, dys, ctx.random_state, activations)
        return None, *dxs, *gradients


def _differentiable(
    plan: Plan, x: Tensor, extras: Sequence[Extra], dys: Sequence[Tensor | None], random_state: Any
) -> Sequence[Tensor | None]:
    """For `create_graph=True`: a replay leaves nothing that autograd could differentiate again."""
    graphs = plan.graphs
    # As views, the inputs end the search for gradients even where one was computed from another.
    extras = [Extra(e.role, e.tensor.view_as(e.tensor), e.dims) for e in extras]
    inputs = [x.view_as(x), *(extra.tensor for extra in extras)]
    with graphs.drawing_from(random_state), torch.autocast(x.device.type, *graphs.autocast):
        results = graphs.run_eagerly(inputs[0], extras)
    leaves = [inputs[index] for index in graphs.differentiated]
    leaves += map(plan.reader.parameters.__getitem__, graphs.trained)
    used = [(y, dy) for y, dy in zip(results, dys, strict=True) if dy is not None]
    ys, given = zip(*used, strict=True)
    return torch.autograd.grad(ys, leaves, given, create_graph=True, allow_unused=True)
