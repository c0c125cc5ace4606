"""A block's arguments: their key, and how each tensor among them is padded to a bucket."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from safeq.graphs.buckets import training_length
from safeq.graphs.ledger import NotReplayable
from safeq.graphs.objects import PLAIN

# transformers hands these to every block, but only the loss reads them.
_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels")
# The dimensions that run along the sequence, by the argument's name and rank.
_SEQUENCE_DIMS = {
    ("attention_mask", 4): (2, 3),
    ("position_embeddings", 2): (0,),
    ("position_embeddings", 3): (1,),
    ("position_embeddings", 4): (2,),
    ("position_ids", 2): (1,),
    ("position_ids", 3): (2,),
    ("cache_position", 1): (0,),
}


@dataclasses.dataclass
class Extra:
    """A tensor argument other than the hidden states."""

    role: tuple[str, int]
    tensor: torch.Tensor
    dims: tuple[int, ...]

    def shape_at(self, length: int) -> tuple[int, ...]:
        return tuple(length if d in self.dims else n for d, n in enumerate(self.tensor.shape))


class Arguments:
    """One call of a block, as transformers hands it to the checkpoint function."""

    def __init__(
        self, call: functools.partial[Any], args: Sequence[Any], names: Sequence[str], pad: bool
    ) -> None:
        self._call = call
        self._positional = dict(zip(names[1:], args[1:], strict=False))
        if len(self._positional) != len(args) - 1 or not _is_hidden_states(args[0]):
            raise NotReplayable("the block does not take (batch, length, width) hidden states")
        self.x: torch.Tensor = args[0]
        self._keywords = {k: v for k, v in call.keywords.items() if k not in _FOR_THE_LOSS}
        self.extras: list[Extra] = []
        self._paddable = pad
        layout = tuple(
            (name, self._read(name, value))
            for name, value in (self._positional | self._keywords).items()
        )
        batch, length, width = self.x.shape
        self.length = training_length(length) if self._paddable else length
        self.key: Hashable = (
            (batch, self.length, width, self.x.dtype, self.x.requires_grad),
            layout,
            tuple((extra.shape_at(self.length), extra.tensor.dtype) for extra in self.extras),
        )

    def _read(self, name: str, value: Any) -> Hashable:
        if isinstance(value, PLAIN):
            if value and name.startswith("output_"):
                raise NotReplayable(f"the call asks for {name}")
            return value
        if type(value) is tuple:
            return tuple(self._read(name, item) for item in value)
        if type(value) is not torch.Tensor:
            raise NotReplayable(f"the block's argument {name} is a {type(value).__name__}")
        if value.requires_grad:
            raise NotReplayable(f"the block's argument {name} needs a gradient")
        if value.device != self.x.device:
            raise NotReplayable(f"the block's argument {name} is on another device")
        dims = _SEQUENCE_DIMS.get((name, value.ndim), ())
        if value.ndim and not (dims and all(value.shape[d] == self.x.shape[1] for d in dims)):
            dims, self._paddable = (), False  # of unknown layout, so every length gets its graphs
        self.extras.append(Extra((name, len(self.extras)), value, dims))
        return torch.Tensor

    def bind(self, tensors: Sequence[torch.Tensor]) -> Callable[[torch.Tensor], Any]:
        """The block as a function of its hidden states, with `tensors` in place of the extras."""
        remaining = iter(tensors)

        def replaced(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(replaced, value))
            return next(remaining) if isinstance(value, torch.Tensor) else value

        positional = [replaced(value) for value in self._positional.values()]
        keywords = {name: replaced(value) for name, value in self._keywords.items()}
        return lambda x: self._call.func(*self._call.args, x, *positional, **keywords)


def _is_hidden_states(x: Any) -> bool:
    return type(x) is torch.Tensor and x.ndim == 3 and x.is_floating_point() and x.numel() > 0


def load_padded(static: torch.Tensor, tensor: torch.Tensor, dims: tuple[int, ...]) -> None:
    """Copy `tensor` into the start of `static`, and make the rest invisible to it."""
    if static.shape == tensor.shape:
        static.copy_(tensor)
        return
    length = tensor.shape[dims[0]]
    start, rest = static.split_with_sizes([length, static.shape[dims[0]] - length], dims[0])
    if len(dims) == 1:
        start.copy_(tensor)
        rest.zero_()
        return
    # A mask. Padded queries see every key, since an empty softmax is NaN. Real queries get -inf
    # and not the dtype's minimum, which a fully masked row would still attend to.
    visible, hidden = (0, -torch.inf) if static.is_floating_point() else (1, 0)
    rest.fill_(visible)
    start[..., :length].copy_(tensor)
    start[..., length:].fill_(hidden)
