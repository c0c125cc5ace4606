"""A block's call without its tensors, and what the block leaves in the containers that it is given.

Gemma 4's blocks hand keys and values on in a dict. Without checkpointing, every block adds its own
to the cache. A graph treats both as further outputs, which are put in place after each replay.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from safeq.graphs.ledger import NotReplayable

Writes = dict[tuple[str, Hashable], Any]  # by the argument's name, and the key or the layer


class MappingLayout(NamedTuple):
    kind: type
    items: tuple[tuple[Hashable, Hashable], ...]


class CacheLayout(NamedTuple):
    layers: frozenset[int]  # the block's own, which are empty


class Call(NamedTuple):
    """In `layout`, the class `Tensor` marks the place of each tensor after the hidden states."""

    function: Callable[..., Any]
    leading: tuple[Any, ...]
    positional: int
    layout: tuple[tuple[str, Hashable], ...]

    def run(self, x: Tensor, *tensors: Tensor) -> tuple[Any, Writes]:
        remaining = iter(tensors)
        values = {name: _filled(layout, remaining) for name, layout in self.layout}
        given = {n: dict(values[n]) for n, layout in self.layout if type(layout) is MappingLayout}
        items = list(values.items())
        positional = (value for _, value in items[: self.positional])
        output = self.function(*self.leading, x, *positional, **dict(items[self.positional :]))

        writes: Writes = {}
        for name, value in items:
            if isinstance(value, _EmptyCache):
                writes |= {(name, layer): pair for layer, pair in value.updates.items()}
            elif name in given:
                if not given[name].keys() <= value.keys():
                    raise NotReplayable(f"the block takes entries out of its argument {name}")
                changed = (key for key in value if value[key] is not given[name].get(key, value))
                writes |= {(name, key): value[key] for key in changed}
        return output, writes


def _filled(layout: Any, tensors: Iterator[Tensor]) -> Any:
    if type(layout) is MappingLayout:
        return layout.kind({key: _filled(value, tensors) for key, value in layout.items})
    if type(layout) is CacheLayout:
        return _EmptyCache(layout.layers)
    if type(layout) is tuple:
        return tuple(_filled(item, tensors) for item in layout)
    return next(tensors) if layout is Tensor else layout


class _EmptyCache:
    """Answers as a `DynamicCache` does its first update of a layer, and refuses all else."""

    def __init__(self, layers: frozenset[int]) -> None:
        self.layers_left = set(layers)
        self.updates: dict[int, Sequence[Tensor]] = {}

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx not in self.layers_left:
            raise _unusual_use("an update of a special kind")
        self.layers_left.remove(layer_idx)
        pair = self.updates[layer_idx] = keys.contiguous(), values.contiguous()
        return pair

    def __getattr__(self, name: str) -> Any:
        raise _unusual_use(name)


def _unusual_use(what: str) -> NotReplayable:
    return NotReplayable(f"the block asks the cache for {what}; pass use_cache=False")
