"""A checkpointed call that also holds its activations, and can let go of them at any time.

The block still runs under the user's checkpoint. What is held spares it the recomputation, and
what has been dropped is recomputed as ever. So the gradients are the same either way.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from safeq.memory.history import tensors_in
from safeq.private.torch import edit_count, saved_tensor_hooks


class Slot:
    """Holds one value for the backward pass, which owns the slot."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Any) -> None:
        self.value = value

    def take(self) -> Any:
        """None once dropped, and the second time: a backward pass may overwrite what it reads."""
        value, self.value = self.value, None
        return value


class Stash:
    """What one call of a block keeps."""

    def __init__(self, kept: bool) -> None:
        self.kept = kept
        self.reached = False  # by the backward pass
        self.size = 0  # of its pass's largest block, in bytes
        self._slots: list[weakref.ref[Slot]] = []

    def hold(self, value: Any) -> Slot:
        slot = Slot(value if self.kept else None)
        self._slots.append(weakref.ref(slot))
        return slot

    def drop(self) -> None:
        self.kept = False
        for reference in self._slots:
            if (slot := reference()) is not None:
                slot.value = None
        self._slots.clear()


def keeping(call: Callable[..., Any], stash: Stash) -> Callable[..., Any]:
    """`call`, for a checkpoint with `use_reentrant=False`."""
    unused = [stash]

    def run(*args: Any) -> Any:
        if not unused:  # the recomputation
            return call(*args)
        hold, (forget, recompute) = unused.pop().hold, saved_tensor_hooks()

        def pack(tensor: Tensor) -> tuple[Slot, int, Any]:
            held = tensor.detach() if tensor.requires_grad else tensor
            return hold(held), edit_count(held), forget(tensor)

        def unpack(packed: tuple[Slot, int, Any]) -> Tensor:
            slot, edits, placeholder = packed
            tensor = slot.take()
            intact = tensor is not None and edit_count(tensor) == edits
            return tensor if intact else recompute(placeholder)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return call(*args)

    return run


def keeping_reentrant(call: Callable[..., Any], stash: Stash) -> Callable[..., Any]:
    """`call`, for a reentrant checkpoint, which gets the first run's graph as its second run's.

    Its backward pass then adds up gradients, and wakes DDP, in the order that it always does.
    """
    slots: list[Slot] = []

    def run(*args: Any) -> Any:
        if not slots:
            inputs = [_leaf(value) for value in args]
            with torch.enable_grad():
                output = call(*inputs)
            slots.append(stash.hold((inputs, output, _edits(output))))
            return _detached(output)
        inputs, output, edits = slots[0].take() or ([], None, None)
        if _edits(output) != edits:
            return call(*args)
        for ours, theirs in zip(inputs, args, strict=True):
            if isinstance(ours, Tensor) and ours.requires_grad:
                ours.register_post_accumulate_grad_hook(partial(_hand_gradient_to, theirs))
        return output

    return run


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
