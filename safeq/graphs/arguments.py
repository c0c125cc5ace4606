"""A block's arguments: their key, their padding to a bucket, and what the block leaves in them.

Gemma 4's blocks hand keys and values on in a dict. Without checkpointing, every block adds its own
to the cache. A graph treats both as further outputs, which are put in place after each replay.
"""

import dataclasses
import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from safeq.graphs.cache import training_length
from safeq.graphs.capture import NotReplayable
from safeq.graphs.objects import PLAIN

Writes = dict[tuple[str, Hashable], Any]  # by the argument's name, and the key or the layer

# transformers hands these to every block, but only the loss reads them.
_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels")
_MASK = "attention_mask"
_ORDINARY_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
# The dimensions that run along the sequence, by the argument's name and rank.
_SEQUENCE_DIMS = {
    ("attention_mask", 2): (1,),
    ("attention_mask", 4): (2, 3),
    ("position_embeddings", 2): (0,),
    ("position_embeddings", 3): (1,),
    ("position_embeddings", 4): (2,),
    ("position_ids", 2): (1,),
    ("position_ids", 3): (2,),
    ("cache_position", 1): (0,),
    ("per_layer_input", 3): (1,),
    ("shared_kv_states", 4): (2,),
}


class MappingLayout(NamedTuple):
    kind: type
    items: tuple[tuple[Hashable, Hashable], ...]


class CacheLayout(NamedTuple):
    layers: frozenset[int]  # the block's own, which are empty


class PaddedRows(NamedTuple):
    """The rows of `dedup`, which stand for the mask. Their tensors are the call's last."""

    form: Any
    tensors: int


class Verbatim(NamedTuple):
    value: Any


class Call(NamedTuple):
    """A block's call without its tensors. In `layout`, the class `Tensor` marks their places."""

    function: Callable[..., Any]
    leading: tuple[Any, ...]
    positional: int
    layout: tuple[tuple[str, Hashable], ...]

    def run(self, x: Tensor, *tensors: Tensor) -> tuple[Any, Writes]:
        remaining = iter(tensors)
        values = {
            name: layout.form.filled(tensors[len(tensors) - layout.tensors :])
            if type(layout) is PaddedRows
            else _filled(layout, remaining)
            for name, layout in self.layout
        }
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
    if type(layout) is Verbatim:
        return layout.value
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


@dataclasses.dataclass
class Extra:
    """A tensor argument other than the hidden states."""

    role: tuple[str, int]
    tensor: Tensor
    dims: tuple[int, ...]

    def shape_at(self, length: int) -> tuple[int, ...]:
        return tuple(length if d in self.dims else n for d, n in enumerate(self.tensor.shape))


class Signature(NamedTuple):
    """What a block's calls have in common."""

    names: list[str]  # of the parameters that may be given by position
    layers: frozenset[int]  # its places in a cache

    @classmethod
    def of(cls, block: nn.Module) -> "Signature":
        parameters = inspect.signature(block.forward).parameters.values()
        layers = (vars(module).get("layer_idx") for module in block.modules())
        return cls(
            [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD],
            frozenset(layer for layer in layers if isinstance(layer, int)),
        )


class Arguments:
    """One call of a block, as transformers hands it to the checkpoint function."""

    def __init__(
        self, call: functools.partial[Any], args: Sequence[Any], signature: Signature, pad: bool
    ) -> None:
        positional = dict(zip(signature.names[1:], args[1:], strict=False))
        if len(positional) != len(args) - 1 or not _is_hidden_states(args[0]):
            raise NotReplayable("the block does not take (batch, length, width) hidden states")
        self.x: Tensor = args[0]
        keywords = {k: v for k, v in call.keywords.items() if k not in _FOR_THE_LOSS}
        self._values = positional | keywords
        self.extras: list[Extra] = []
        self._paddable, self._layers = pad, signature.layers
        layout = tuple((name, self._argument(name, value)) for name, value in self._values.items())
        self.call = self.unpadded = Call(call.func, call.args, len(positional), layout)
        batch, length, width = self.x.shape
        self.length = training_length(length) if self._paddable else length
        if type(rows := dict(layout).get(_MASK)) is Verbatim:
            form, tensors = rows.value.padded(self.length, training_length)
            self.extras += (Extra(("rows", i), tensor, ()) for i, tensor in enumerate(tensors))
            layout = tuple((dict(layout) | {_MASK: PaddedRows(form, len(tensors))}).items())
            self.call = self.call._replace(layout=layout)
        self.key: Hashable = (
            (batch, self.length, width, self.x.dtype, self.x.requires_grad),
            layout,
            tuple(
                (extra.shape_at(self.length), extra.tensor.dtype, extra.tensor.requires_grad)
                for extra in self.extras
            ),
        )

    def _argument(self, name: str, value: Any) -> Hashable:
        if name == _MASK and hasattr(value, "padded"):
            return Verbatim(value)
        if type(value) is DynamicCache:
            return CacheLayout(_empty_layers(value, self._layers))
        if type(value) is dict or (isinstance(value, UserDict) and vars(value).keys() == {"data"}):
            items = tuple((key, self._read(name, item)) for key, item in value.items())
            return MappingLayout(type(value), items)
        return self._read(name, value)

    def _read(self, name: str, value: Any) -> Hashable:
        if isinstance(value, PLAIN):
            if value and name.startswith("output_"):
                raise NotReplayable(f"the call asks for {name}")
            return value
        if type(value) is tuple:
            return tuple(self._read(name, item) for item in value)
        if type(value) is not Tensor:
            raise NotReplayable(f"the block's argument {name} is a {type(value).__name__}")
        if value.device != self.x.device:
            raise NotReplayable(f"the block's argument {name} is on another device")
        dims = _SEQUENCE_DIMS.get((name, value.ndim), ())
        if value.ndim and not (dims and all(value.shape[d] == self.x.shape[1] for d in dims)):
            dims, self._paddable = (), False  # of unknown layout, so every length gets its graphs
        self.extras.append(Extra((name, len(self.extras)), value, dims))
        return Tensor

    def deliver(self, writes: Writes) -> None:
        """Leave in the caller's containers what the block would have."""
        for (name, key), value in writes.items():
            container: Any = self._values[name]
            if type(container) is DynamicCache:
                container.update(*value, key)
            else:
                container[key] = value


def _empty_layers(cache: DynamicCache, indices: frozenset[int]) -> frozenset[int]:
    """Those of the block's layers that a graph can fill. A cache may make them only when asked."""
    if cache.offloading:
        raise NotReplayable("the cache is offloaded; pass use_cache=False")
    layers: dict[int, Any] = {i: cache.layers[i] for i in indices if i < len(cache.layers)}
    special = {i for i, layer in layers.items() if type(layer) not in _ORDINARY_LAYERS}
    if any(layers[index].get_seq_length() for index in layers.keys() - special):
        raise NotReplayable("the cache already holds keys and values, as in prefix tuning")
    return indices - special


def _is_hidden_states(x: Any) -> bool:
    return type(x) is Tensor and x.ndim == 3 and x.is_floating_point() and x.numel() > 0


def load_padded(static: Tensor, tensor: Tensor, dims: tuple[int, ...]) -> None:
    """Copy `tensor` into the start of `static`, and make the rest invisible to it."""
    if static.shape == tensor.shape:
        static.copy_(tensor)
        return
    length = tensor.shape[dims[0]]
    start = static.narrow(dims[0], 0, length)
    rest = static.narrow(dims[0], length, static.shape[dims[0]] - length)
    if len(dims) == 1:
        rest.zero_()
        start.copy_(tensor)
        return
    # A mask. Padded queries see every key, since an empty softmax is NaN. Real queries get -inf
    # and not the dtype's minimum, which a fully masked row would still attend to.
    visible, hidden = (0, -torch.inf) if static.is_floating_point() else (1, 0)
    rest.fill_(visible)
    start[..., length:].fill_(hidden)
    start[..., :length].copy_(tensor)


def unpadded(static: Tensor, length: int, dims: tuple[int, ...]) -> Tensor:
    """A copy of the real positions."""
    for dim in dims:
        if static.shape[dim] != length:
            static = static.narrow(dim, 0, length)
    return static.clone(memory_format=torch.contiguous_format)
