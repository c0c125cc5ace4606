"""Where a batch's tokens lie in the single row that the stack runs on, as tensors on the device.

The layout travels as the attention mask. So a checkpoint's recomputation finds it among the
block's arguments, however long after the forward pass it runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeq.dedup.tokens import Array, Tokens

_GROUPS = 64


class Unsupported(Exception):
    """The call takes the ordinary pass. The message says why, for the report."""


class Rectangle(NamedTuple):
    """Moves values between the row of distinct tokens and the batch's own shape."""

    kept: Tensor  # [distinct]: flat positions in the batch
    source: Tensor  # [batch, length]: the token that stands for each position
    real: Tensor | None  # [batch, length]: the padding mask, if there is any padding

    def spread(self, packed: Tensor) -> Tensor:
        """[1, distinct, ...] to [batch, length, ...]."""
        return repeat(packed.squeeze(0), self.source.flatten()).unflatten(0, self.source.shape)

    def pack(self, spread: Tensor) -> Tensor:
        """[batch, length, ...] to [1, distinct, ...]."""
        return spread.flatten(0, 1).index_select(0, self.kept.to(spread.device))[None]


class Paths(NamedTuple):
    """For attention of each row's own queries to its whole path.

    The tokens after the real ones are a sequence without keys, so their result is zero.
    """

    keys: Tensor | None  # all paths, end to end. None if nothing is shared
    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int


class Layout(NamedTuple):
    """What a token mixer gets in place of its mask."""

    rectangle: Rectangle | None  # None only in a graph that does not need it
    paths: Paths | None  # None if attention has to run on the rectangle
    is_causal_mask: bool  # or else it stands for the 2D padding mask
    window: int | None
    origin: "Placeholder | None"  # None in a graph

    def padded(self, length: int, round_up: Callable[[int], int]) -> "Padded":
        """For a CUDA graph of `length` tokens: its key, and tensors of rounded shapes."""
        assert self.origin is not None
        part: Rectangle | Paths
        if self.paths is not None and self.paths.query_offsets.is_cuda:
            part = self.origin.rounded_paths(length)
        else:
            part = self.origin.rounded_rectangle(length, round_up)
        fields = tuple(Tensor if isinstance(field, Tensor) else field for field in part)
        form = Form(type(part), fields, self.is_causal_mask, self.window)
        return form, tuple(field for field in part if isinstance(field, Tensor))


class Form(NamedTuple):
    """A layout without its tensors. In `fields`, the class `Tensor` marks their places."""

    part: Callable[..., Rectangle | Paths]
    fields: tuple[Any, ...]
    is_causal_mask: bool
    window: int | None

    def filled(self, tensors: Sequence[Tensor]) -> Layout:
        remaining = iter(tensors)
        part = self.part(*(next(remaining) if it is Tensor else it for it in self.fields))
        if isinstance(part, Paths):
            return Layout(None, part, self.is_causal_mask, self.window, None)
        return Layout(part, None, self.is_causal_mask, self.window, None)


Padded = tuple[Form, tuple[Tensor, ...]]


class Placeholder:
    """What the stack gets in place of its 2D mask.

    It is no tensor, and does only what transformers' mask builders ask of a mask. So a model that
    computes anything else from its mask raises, and is refused.
    """

    ndim = 2

    def __init__(self, tokens: Tokens, device: torch.device, use_paths: bool) -> None:
        self.tokens, self.shape = tokens, torch.Size([1, len(tokens)])
        self._rectangle = functools.cache(functools.partial(_rectangle, tokens, device))
        self._paths = functools.cache(functools.partial(_paths, tokens, device))
        self.rectangle = self._rectangle(len(tokens), tokens.real.shape[1])
        self._use_paths = use_paths
        self.is_padding_mask = False  # until a mixer takes it as one

    def as_padding_mask(self) -> Layout:
        self.is_padding_mask = True
        return Layout(self.rectangle, None, False, None, self)

    def as_causal_mask(self, window: int | None) -> Layout:
        # A window counts the batch's columns, and a path leaves out the holes.
        is_limited = window is not None and window < self.tokens.real.shape[1]
        use_paths = self._use_paths and not (is_limited and self.tokens.has_holes)
        paths = self._paths(len(self.tokens), False) if use_paths else None
        return Layout(self.rectangle, paths, True, window, self)

    def padded(self, length: int, round_up: Callable[[int], int]) -> Padded:
        return self.as_padding_mask().padded(length, round_up)

    def rounded_paths(self, length: int) -> Paths:
        return self._paths(length, True)

    def rounded_rectangle(self, length: int, round_up: Callable[[int], int]) -> Rectangle:
        """Under eager attention, the query at a padded position may see every column."""
        width = self.tokens.real.shape[1]
        return self._rectangle(length, width if self.tokens.computes_padding else round_up(width))

    def to(self, *args: Any, **kwargs: Any) -> "Placeholder":
        return self

    def contiguous(self) -> "Placeholder":
        return self

    def __getitem__(self, index: Any) -> "Placeholder":
        if index != (slice(None), slice(-self.shape[1], None)):
            raise Unsupported("the model takes its attention mask apart")
        return self

    def __eq__(self, other: object) -> Any:
        """`torch.all(mask == 1)` asks whether the mask can be dropped."""
        return _NotAll() if type(other) is int and other == 1 else self is other

    __hash__ = object.__hash__


class _NotAll:
    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return False if function is torch.all else NotImplemented


def _rectangle(tokens: Tokens, device: torch.device, count: int, width: int) -> Rectangle:
    """Further tokens are fillers, and further columns are padding."""
    length = tokens.real.shape[1]
    kept = np.pad(tokens.kept // length * width + tokens.kept % length, (0, count - len(tokens)))
    columns = (0, 0), (0, width - length)
    source = np.pad(tokens.source, columns, constant_values=len(tokens) - 1)
    real = None if tokens.real.all() else send(np.pad(tokens.real, columns), device)
    return Rectangle(send(kept, device), send(source, device), real)


def _paths(tokens: Tokens, device: torch.device, count: int, rounded: bool) -> Paths:
    """Every query and key is in some sequence, since the kernel leaves others unwritten."""
    queries, lengths = [*tokens.own], [len(path) for path in tokens.paths]
    used, keys, total = sum(lengths), None, count
    if lengths != queries:
        total = count * _power_of_two(-(-used // count)) if rounded else used
        spare = np.full(total - used, len(tokens) - 1)
        keys = send(np.concatenate([*tokens.paths, spare]), device)
    queries.append(count - sum(queries))
    lengths.append(0)
    lengths += (min(count, total - start) for start in range(used, total, count))
    sequences = len(tokens.real) + 1 + total // count if rounded else len(lengths)
    padded = (np.pad(each, (1, sequences - len(each))) for each in (queries, lengths))
    query_offsets, key_offsets = (send(each.cumsum(dtype=np.int32), device) for each in padded)
    # The kernel has a special case for one query in every sequence, which ignores the offsets.
    most = (count, count) if rounded else (max(2, *queries), max(lengths))
    return Paths(keys, query_offsets, key_offsets, *most)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def send(array: Array, device: torch.device) -> Tensor:
    """CUDA has copied pageable memory by the time that it returns, so nothing needs to wait."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def repeat(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, where many indices may be equal."""
    return _Repeat.apply(rows, index.to(rows.device))  # type: ignore[no-untyped-call]


class _Repeat(torch.autograd.Function):
    """torch would add up a shared token's gradients in 16 bits, rounding after each."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (index,), wide = ctx.saved_tensors, dy.to(torch.promote_types(dy.dtype, torch.float32))
        if dy.is_cuda:
            return _sorted_sums(wide, index, ctx.shape[0]).to(dy.dtype), None
        return wide.new_zeros(ctx.shape).index_add_(0, index, wide).to(dy.dtype), None


def _sorted_sums(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """`index_add_` in a fixed order. On CUDA that uses atomics, as `index_put_` does on a CPU.

    `index_put_` sorts without waiting for the device, and adds equal indices one after another. The
    highest, the filler's, may occur thousands of times, so its rows are added in groups first.
    """
    highest = index.amax(0, keepdim=True)
    groups = torch.arange(len(index), device=index.device) % _GROUPS + count
    sums = rows.new_zeros(count + _GROUPS, *rows.shape[1:])
    sums.index_put_((groups.where(index == highest, index),), rows, accumulate=True)
    return sums.index_copy_(0, highest, sums[count:].sum(0, keepdim=True))[:count]
