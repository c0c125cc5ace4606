"""Keys, values and recurrent state at fixed addresses, behind generate()'s DynamicCache."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, LinearAttentionLayer

from safeq.fuse.decode import write_cache
from safeq.graphs import recurrent
from safeq.graphs.cache import cache_length
from safeq.graphs.capture import NotReplayable

_PARTS = ("keys", "values")
# By name, since older versions of transformers lack some.
_ORDINARY_LAYERS = {
    getattr(cache_utils, name, None)
    for name in (
        *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
        *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    )
}
# Sliding-window layers keep their whole history here, and leave the window to the mask. Past this
# length, or twice the window, that would cost too much more memory than the eager cache.
_LONGEST_SLIDING = 4096


def length_of(cache: Any) -> int:
    """How many positions the cache has seen. Raises unless a step on it can be replayed."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "offloaded" if getattr(cache, "offloading", False) else f"a {type(cache).__name__}"
        raise NotReplayable(f"the cache is {kind}, and only the default one is replayed")
    for layer in cache.layers:
        if type(layer) not in _ORDINARY_LAYERS:
            raise NotReplayable(f"the cache holds a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise NotReplayable("the cache records its past states")
    layers = _attention_layers(cache)
    if not layers:
        raise NotReplayable("the cache holds no keys and values")
    length = layers[0].get_seq_length()
    if not length or any(layer.get_seq_length() != length for layer in layers):
        raise NotReplayable("the prompt did not fill every layer of the cache")
    for layer in layers:
        if layer.is_sliding and length >= max(_LONGEST_SLIDING, 2 * layer.sliding_window):
            raise NotReplayable("the text is far longer than the model's sliding window")
    return length


def layout_of(cache: Any) -> Hashable:
    """All that a graph bakes in about the cache, but for its length."""
    pairs = tuple((*t.shape[:2], t.shape[3], t.dtype, t.device) for t in _contents(cache))
    return tuple(map(type, cache.layers)), pairs, recurrent.layout_of(cache)


def disposable(cache: Any) -> DynamicCache:
    """A cache that serves one eager step, and changes only the recurrent state of `cache`."""
    twin = copy.copy(cache)
    twin.layers = list(map(recurrent.twin, cache.layers))
    for layer, source in zip(_attention_layers(twin), _attention_layers(cache), strict=True):
        layer.update = lambda *args, source=source, **kwargs: copy.copy(source).update(
            *args, **kwargs
        )
    return twin


class CacheStore:
    """One flat storage for each layer's keys and one for its values, and the recurrent `states`.

    They are laid out (position, batch, head, channel), so every bucket is a prefix and every batch
    size fits. While generate() runs, its cache's tensors are views of them: it stays truthful, and
    any step can run eagerly.
    """

    def __init__(self, on_move: Callable[[], None]) -> None:
        self._on_move = on_move
        self.clear()

    def clear(self) -> None:
        self._on_move()
        self.capacity = 0  # positions
        self.layout: Hashable = None
        self.states = recurrent.States(self._on_move)
        self._storage: list[torch.Tensor] = []
        self._tensors: list[torch.Tensor] = []  # (batch, head, capacity, channel), as a cache's
        self._published: list[torch.Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes for storage in self._storage) + self.states.nbytes

    def bytes_for(self, cache: Any, capacity: int) -> int:
        """With the copies of the recurrent state that checking a graph takes."""
        a_position = sum(tensor.nbytes // tensor.shape[2] for tensor in _contents(cache))
        return capacity * a_position + 2 * sum(t.nbytes for t in recurrent.tensors_of(cache))

    def backs(self, cache: Any) -> bool:
        """Whether the cache is as the last step left it."""
        contents = _contents(cache) if type(cache) is DynamicCache else [None]
        is_same = list(map(id, self._published)) == list(map(id, contents))
        return is_same and self.states.backs(cache)

    def adopt(self, cache: Any, capacity: int) -> None:
        """Move the cache's contents here, one tensor at a time."""
        length, self.layout = length_of(cache), layout_of(cache)
        self._published, self._tensors = [], []
        self.states.adopt(cache)
        places = [(layer, part) for layer in _attention_layers(cache) for part in _PARTS]
        if len(self._storage) != len(places):
            self._on_move()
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
        for layer in _attention_layers(cache):
            kept = length
            if layer.is_sliding:
                layer.cumulative_length, kept = length, min(length, layer.sliding_window - 1)
            layer.keys = next(tensors).narrow(2, length - kept, kept)
            layer.values = next(tensors).narrow(2, length - kept, kept)
        self._published = _contents(cache)

    def release(self, cache: Any) -> None:
        """Give a cache that outlives generate() memory of its own."""
        ours = {storage.data_ptr() for storage in self._storage}
        self.states.release(cache)
        for layer in _attention_layers(cache):
            for part in _PARTS:
                held = getattr(layer, part)
                if held is not None and held.untyped_storage().data_ptr() in ours:
                    setattr(layer, part, held.clone(memory_format=torch.contiguous_format))

    def bucket(self, cache: Any, length: int, position: torch.Tensor) -> Cache:
        """What a graph sees: a fixed length, and the position to write as a tensor."""
        tensors = (tensor.narrow(2, 0, length) for tensor in self._tensors)
        layers = list(map(recurrent.twin, cache.layers))
        for layer in layers:
            if isinstance(layer, DynamicLayer):
                is_hybrid = isinstance(layer, LinearAttentionLayer)
                layer.__class__ = _HybridBucketLayer if is_hybrid else _BucketLayer
                vars(layer).update(keys=next(tensors), values=next(tensors), position=position)
        return Cache(layers=layers)


def capacity_for(length: int, longest: int) -> int:
    """Room to grow, but not for a generous `max_new_tokens` that is never reached."""
    return cache_length(max(length, min(longest, length + max(256, length // 4))))


class _BucketLayer(DynamicLayer):
    is_compileable = True  # so that transformers builds the mask without looking at it
    keys: torch.Tensor
    values: torch.Tensor
    position: torch.Tensor

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        write_cache(self.keys, self.values, self.position, key_states, value_states)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.position

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0


class _HybridBucketLayer(_BucketLayer, LinearAttentionLayer):  # type: ignore[misc]
    """For a block that has both attention and a recurrent mixer."""


def _attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if isinstance(layer, DynamicLayer)]


def _contents(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in _attention_layers(cache) for tensor in (layer.keys, layer.values)]
