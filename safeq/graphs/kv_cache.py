"""Keys and values at fixed addresses, behind the DynamicCache that generate() made."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from safeq.graphs.cache import cache_length
from safeq.graphs.capture import NotReplayable

_PARTS = ("keys", "values")
# Sliding-window layers keep their whole history here, and leave the window to the mask. Past this
# length, or twice the window, that would cost too much more memory than the eager cache.
_LONGEST_SLIDING = 4096


def require_ordinary(cache: Any) -> None:
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "offloaded" if getattr(cache, "offloading", False) else f"a {type(cache).__name__}"
        raise NotReplayable(f"the cache is {kind}, and only the default one is replayed")
    layers: list[Any] = cache.layers
    for layer in layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise NotReplayable(f"the cache holds a {type(layer).__name__}")
    length = cache.get_seq_length()
    if not length or any(layer.get_seq_length() != length for layer in layers):
        raise NotReplayable("the prompt did not fill every layer of the cache")
    for layer in layers:
        if layer.is_sliding and length >= max(_LONGEST_SLIDING, 2 * layer.sliding_window):
            raise NotReplayable("the text is far longer than the model's sliding window")


def disposable(cache: Any) -> DynamicCache:
    """A cache that serves one eager step, neither changing `cache` nor holding a copy of it."""
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for layer, source in zip(twin.layers, cache.layers, strict=True):
        layer.update = lambda *args, source=source, **kwargs: copy.copy(source).update(
            *args, **kwargs
        )
    return twin


class KeyValueStore:
    """One flat storage for each layer's keys and one for its values.

    They are laid out (position, batch, head, channel), so every bucket is a prefix and every batch
    size fits. While generate() runs, its cache's tensors are views of them: it stays truthful, and
    any step can run eagerly.
    """

    def __init__(self, on_move: Callable[[], None]) -> None:
        self._on_move = on_move
        self.capacity = 0  # positions
        self.layout: tuple[Any, ...] = ()
        self._storage: list[torch.Tensor] = []
        self._tensors: list[torch.Tensor] = []  # (batch, head, capacity, channel), as a cache's
        self._published: list[torch.Tensor] = []

    def backs(self, cache: Any) -> bool:
        """Whether the cache is as the last step left it."""
        return list(map(id, self._published)) == list(map(id, _contents(cache)))

    def adopt(self, cache: Any, capacity: int) -> None:
        """Move the cache's contents here, one tensor at a time."""
        length = cache.get_seq_length()
        self._published, self._tensors = [], []
        self.layout = tuple((*t.shape[:2], t.shape[3], t.dtype, t.device) for t in _contents(cache))
        places = [(layer, part) for layer in cache.layers for part in _PARTS]
        if len(self._storage) != len(places):
            self._storage = [torch.empty(0)] * len(places)
        for index, (layer, part) in enumerate(places):
            held, storage = getattr(layer, part), self._storage[index]
            batch, heads, kept, channels = held.shape
            size = capacity * batch * heads * channels
            if len(storage) < size or (storage.dtype, storage.device) != (held.dtype, held.device):
                self._on_move()
                with torch.inference_mode(False):
                    storage = torch.empty(size, dtype=held.dtype, device=held.device)
                self._storage[index] = storage
            elif held.untyped_storage().data_ptr() == storage.data_ptr():
                held = held.clone()
            # Masked positions must be finite, since attention multiplies them by zero.
            tensor = storage[:size].zero_().view(capacity, batch, heads, channels)
            self._tensors.append(tensor.permute(1, 2, 0, 3))
            setattr(layer, part, self._tensors[-1][:, :, length - kept : length].copy_(held))
        self.capacity, self._published = capacity, _contents(cache)

    def publish(self, cache: Any, length: int) -> None:
        """Let the cache show the first `length` positions, as an eager step would have."""
        tensors = iter(self._tensors)
        for layer in cache.layers:
            kept = length
            if layer.is_sliding:
                layer.cumulative_length, kept = length, min(length, layer.sliding_window - 1)
            layer.keys = next(tensors).narrow(2, length - kept, kept)
            layer.values = next(tensors).narrow(2, length - kept, kept)
        self._published = _contents(cache)

    def release(self, cache: Any) -> None:
        """Give a cache that outlives generate() memory of its own."""
        ours = {storage.data_ptr() for storage in self._storage}
        for layer in cache.layers:
            for part in _PARTS:
                held = getattr(layer, part)
                if held is not None and held.untyped_storage().data_ptr() in ours:
                    setattr(layer, part, held.clone(memory_format=torch.contiguous_format))

    def bucket(self, length: int, position: torch.Tensor) -> Cache:
        """What a graph sees: a fixed length, and the position to write as a tensor."""
        tensors = [tensor.narrow(2, 0, length) for tensor in self._tensors]
        pairs = zip(tensors[::2], tensors[1::2], strict=True)
        return Cache(layers=[_BucketLayer(keys, values, position) for keys, values in pairs])


def capacity_for(length: int, longest: int) -> int:
    """Room to grow, but not for a generous `max_new_tokens` that is never reached."""
    return cache_length(max(length, min(longest, length + max(256, length // 4))))


class _BucketLayer(DynamicLayer):
    is_compileable = True  # so that transformers builds the mask without looking at it
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.position = position

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys.index_copy_(2, self.position.view(1), key_states.to(self.keys.dtype))
        self.values.index_copy_(2, self.position.view(1), value_states.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.position

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0


def _contents(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
