"""A checkpointed call that also saves its activations, and can let go of them at any time.

The block still runs under the user's checkpoint. What is saved spares it the recomputation, and
what has been dropped is recomputed as ever. So the gradients are the same either way.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError

from safeq.blocks.history import tensors_in
from safeq.private.torch import edit_count, saved_tensor_hooks

Rerun = Callable[..., Any]  # what the checkpoint's backward pass calls in place of the block


class SavedValue:
    """Holds one value for the backward pass, which owns this object."""

    __slots__ = ("__weakref__", "edits", "shape", "value")

    def __init__(self, value: Any, edits: Any = None, shape: torch.Size | None = None) -> None:
        self.value, self.edits, self.shape = value, edits, shape

    def take(self) -> Any:
        """None once dropped, and the second time: a backward pass may overwrite what it reads."""
        value, self.value = self.value, None
        return value


class SavedActivations:
    """What one call of a block saves, for as long as it is `kept`."""

    def __init__(self, kept: bool) -> None:
        self.kept = kept
        self.reached = False  # by the backward pass
        self.refusal: str | None = None  # why it could not keep, though there was room
        self.size = 0  # of its pass's largest block, in bytes
        self.values: list[weakref.ref[SavedValue]] = []

    def hold(self, value: Any, edits: Any = None) -> SavedValue:
        held = SavedValue(value if self.kept else None, edits)
        self.values.append(weakref.ref(held))
        return held

    def drop(self) -> None:
        for reference in self.values if self.kept else ():
            if (held := reference()) is not None:
                held.value = None
        self.kept = False


def saving(block: nn.Module, call: partial[Any], saved: SavedActivations) -> Callable[..., Any]:
    """What to checkpoint in place of `call`. Trainers look for the block in it, as in `call`."""
    reruns: list[Rerun] = []

    def run(_block: nn.Module, *args: Any) -> Any:
        if reruns:
            return reruns[0](*args)
        # Trainers override `use_reentrant`, so its effect tells the kind.
        first_run = _beside_checkpoint if torch.is_grad_enabled() else _ahead_of_reentrant
        output, rerun = first_run(call, args, saved)
        reruns.append(rerun)
        return output

    return partial(MethodType(run, block))


def _beside_checkpoint(
    call: partial[Any], args: tuple[Any, ...], saved: SavedActivations
) -> tuple[Any, Rerun]:
    """The checkpoint is given one empty tensor to save, and asking for it reruns the block.

    Its own hook on each of a block's sixty saved tensors would cost half of the eager forward pass.
    """
    hooks = saved_tensor_hooks()
    if hooks is None or hooks[0].__module__ != CheckpointError.__module__:
        return call(*args), call  # the trainer has passed over this block
    (forget, recompute), values, reference = hooks, saved.values, weakref.ref

    def pack(tensor: Tensor) -> SavedValue:
        # An output that held its own `grad_fn` would never be freed.
        held = SavedValue(
            tensor if tensor.is_leaf else tensor.detach(), edit_count(tensor), tensor.shape
        )
        values.append(reference(held))
        return held

    def unpack(held: SavedValue) -> Tensor:
        if held.value is None or held.edits not in (None, edit_count(held.value)):
            saved.drop()
            recompute(placeholder)
        return held.take()

    with saved_tensors_hooks(pack, unpack):
        output = call(*args)
    placeholder = forget(torch.empty(0))
    return output, partial(_refill, call, values)


def _refill(call: partial[Any], values: list[weakref.ref[SavedValue]], *args: Any) -> Any:
    finish, _ = saved_tensor_hooks()
    remaining = values[::-1]

    def pack(tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if remaining:
            if (held := remaining.pop()()) is not None:
                if tensor.shape != held.shape:
                    raise CheckpointError(
                        f"A recomputed block saved a tensor of shape {tuple(tensor.shape)} where "
                        "its forward pass saved another. Change no adapter before backward()."
                    )
                held.value, held.edits = tensor, None
            if not remaining:
                finish(torch.empty(0))  # the checkpoint stops the block here
        return tensor

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        return call(*args)


def _ahead_of_reentrant(
    call: partial[Any], args: tuple[Any, ...], saved: SavedActivations
) -> tuple[Any, Rerun]:
    """The rerun answers with the first run's graph.

    The checkpoint's backward pass then adds up gradients, and wakes DDP, in its usual order.
    """
    if any(isinstance(value, Mapping) for value in (*args, *call.keywords.values())):
        saved.refusal = "blocks share tensors, which needs use_reentrant=False"
        saved.drop()
        return call(*args), call
    inputs = [_leaf(value) for value in args]
    with torch.enable_grad():
        output = call(*inputs)
    return _detached(output), partial(_again, call, saved.hold((inputs, output), _edits(output)))


def _again(call: partial[Any], held: SavedValue, *args: Any) -> Any:
    inputs, output = held.take() or (None, None)
    if inputs is None or _edits(output) != held.edits:
        return call(*args)
    for ours, theirs in zip(inputs, args, strict=True):
        if isinstance(ours, Tensor) and ours.requires_grad:
            ours.register_post_accumulate_grad_hook(partial(_hand_gradient_to, theirs))
    return output


def _leaf(value: Any) -> Any:
    is_tensor = isinstance(value, Tensor)
    return value.detach().requires_grad_(value.requires_grad) if is_tensor else value


def _detached(output: Any) -> Any:
    if isinstance(output, tuple | list):
        return tuple(part.detach() if isinstance(part, Tensor) else part for part in output)
    return output.detach() if isinstance(output, Tensor) else output


def _edits(output: Any) -> list[int]:
    return [edit_count(tensor) for tensor in tensors_in(output)]


def _hand_gradient_to(receiver: Tensor, leaf: Tensor) -> None:
    receiver.grad = leaf.grad
