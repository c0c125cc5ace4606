"""The state of a cache's linear-attention, Mamba and convolution layers, at fixed addresses.

A step overwrites it in place. So whoever runs a step that may not count must first copy it.
"""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from safeq.graphs.capture import NotReplayable
from safeq.graphs.objects import PLAIN

# Copying more before every token would take longer than launching the step ahead gains.
_MOST_SAVED = 2**27
_ALIGNMENT = 256  # bytes
# What a layer that also attends has for that.
_OF_ATTENTION = ("keys", "values", "position", "cumulative_length")

Place = tuple[dict[Any, Any], Hashable]


def _places(cache: Any) -> Iterator[Place]:
    """Every attribute of the recurrent layers, and every entry of those that are dicts."""
    for layer in cache.layers:
        if isinstance(layer, LinearAttentionLayer):
            attributes = vars(layer)
            for name, value in attributes.items():
                if type(value) is dict:
                    yield from ((value, key) for key in value)
                elif name not in _OF_ATTENTION:
                    yield attributes, name


def _tensor_places(cache: Any) -> list[Place]:
    """A layer that has not run keeps its counter on the host."""
    return [(t, key) for t, key in _places(cache) if isinstance(t[key], Tensor) and t[key].is_cuda]


def tensors_of(cache: Any) -> list[Tensor]:
    return [table[key] for table, key in _tensor_places(cache)]


def layout_of(cache: Any) -> Hashable:
    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.dtype, value.device
        return value if isinstance(value, PLAIN) else type(value)

    return tuple((key, described(table[key])) for table, key in _places(cache))


def twin(layer: Any) -> Any:
    """A layer with the same tensors, whose attributes can change without changing this one's."""
    other = copy.copy(layer)
    vars(other).update({name: dict(v) for name, v in vars(layer).items() if type(v) is dict})
    return other


class States:
    """All of it lies in one storage, so that one copy saves it."""

    def __init__(self, on_move: Callable[[], None]) -> None:
        self._on_move = on_move
        with torch.inference_mode(False):
            self._storage = self._used = torch.empty(0, dtype=torch.uint8)
        self._saved: Tensor | None = None
        self._tensors: list[Tensor] = []
        self._layout: Hashable = None

    @property
    def nbytes(self) -> int:
        return len(self._storage)

    @property
    def can_be_saved(self) -> bool:
        return self._saved is not None

    def backs(self, cache: Any) -> bool:
        return not self._tensors or list(map(id, self._tensors)) == list(map(id, tensors_of(cache)))

    def adopt(self, cache: Any) -> None:
        """Move the cache's state here. The same layout always gets the same addresses."""
        if self._tensors and self.backs(cache):
            return
        self.release(cache)
        places, held = _tensor_places(cache), tensors_of(cache)
        self._tensors, self._saved, self._layout = [], None, layout_of(cache)
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in held]
        if len({tensor.device for tensor in held}) > 1:
            raise NotReplayable("the cache is spread over several devices")
        with torch.inference_mode(False):
            if held and (len(self._storage) < sum(sizes) or self._storage.device != held[0].device):
                self._on_move()
                self._storage = torch.empty(sum(sizes), dtype=torch.uint8, device=held[0].device)
            self._used = self._storage[: sum(sizes)]
            for tensor, part in zip(held, self._used.split(sizes) if held else (), strict=True):
                view = part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                self._tensors.append(view.data)
            if 0 < sum(sizes) <= _MOST_SAVED:
                self._saved = torch.empty_like(self._used)
        for (table, key), static in zip(places, self._tensors, strict=True):
            static.copy_(table[key])
            table[key] = static

    def release(self, cache: Any) -> None:
        """Give the cache memory of its own."""
        for table, key in _tensor_places(cache):
            if table[key].untyped_storage().data_ptr() == self._storage.data_ptr():
                table[key] = table[key].clone()

    def save(self) -> None:
        if self._saved is not None:
            self._saved.copy_(self._used)

    def restore(self) -> None:
        if self._saved is not None:
            self._used.copy_(self._saved)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[Callable[[], object]]:
        """The state is put back at the end, and whenever the function that this gives is called."""
        before = self._used.clone()
        try:
            yield lambda: self._used.copy_(before)
        finally:
            self._used.copy_(before)

    def values(self) -> dict[str, Tensor]:
        """Copies to compare, by dtype."""
        groups: dict[str, list[Tensor]] = {}
        for tensor in self._tensors:
            groups.setdefault(f"recurrent state in {tensor.dtype}", []).append(tensor.flatten())
        return {name: torch.cat(tensors) for name, tensors in groups.items()}

    def require_in_place(self, cache: Any) -> None:
        """After a step on twins of the layers. A replay would skip what it did to those."""
        if not self.backs(cache) or layout_of(cache) != self._layout:
            raise NotReplayable("the step replaces its recurrent state, and does not overwrite it")
