"""One call of a decoder stack, and running it on the distinct tokens."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from safeq.dedup.layout import Placeholder, Rectangle, Unsupported
from safeq.dedup.mixers import PASSED_ALONG, renamed_attention

CACHES = ("cache", "past_key_values")  # transformers has renamed it
_OUTPUTS = ("hidden_states", "router_logits")


_decided = ContextVar("decided", default=False)


class Stack(NamedTuple):
    """A multimodal model keeps the ids from its decoder. So its text is packed at its own entry."""

    entry: Any  # whose `forward` is called
    decoder: Any  # which calls the blocks. In a text model it is the same


@contextlib.contextmanager
def decided() -> Iterator[None]:
    """A decoder within runs as it is called."""
    token = _decided.set(True)
    try:
        yield
    finally:
        _decided.reset(token)


is_decided = _decided.get


class Kind(NamedTuple):
    """The calls that one check of a model speaks for."""

    cache: str | None  # the argument's name, if the call returns a cache
    outputs: tuple[str, ...]
    embeds: tuple[int, torch.dtype] | None  # the width and dtype of `inputs_embeds`
    positions: tuple[int, ...] | None  # the dimensions of `position_ids` before the batch


@dataclasses.dataclass
class Call:
    stack: Stack
    inputs: Tensor  # ids or embeddings
    mask: Tensor | None
    positions: Tensor | None
    options: dict[str, Any]
    kind: Kind
    refusal: str | None  # why it needs the ordinary pass, whatever the model and the tokens

    @classmethod
    def of(cls, stack: Stack, names: list[str], arguments: dict[str, Any]) -> "Call":
        """`names` are the entry's parameters."""
        options = {name: value for name, value in arguments.items() if value is not None}
        ids, embeds = options.pop("input_ids", None), options.pop("inputs_embeds", None)
        mask, positions = options.pop("attention_mask", None), options.pop("position_ids", None)
        if type(last := options.get("logits_to_keep")) is int and not last:  # which keeps them all
            del options["logits_to_keep"]
        inputs: Any = embeds if ids is None else ids if embeds is None else None
        if not _is_plain(inputs) or inputs.ndim != 2 + (ids is None) or not inputs.numel():
            raise Unsupported("the inputs are not an ordinary batch")

        def setting(name: str) -> Any:
            value = options.get(name, getattr(stack.decoder.config, name, False))
            return value is not None and value is not False

        checkpoints = getattr(stack.decoder, "gradient_checkpointing", 0) and stack.decoder.training
        caches = setting("use_cache") and not (checkpoints and torch.is_grad_enabled())
        kind = Kind(
            next((name for name in CACHES if name in names), CACHES[0]) if caches else None,
            tuple(name for name in _OUTPUTS if setting(f"output_{name}")),
            None if embeds is None else (embeds.shape[2], embeds.dtype),
            tuple(positions.shape[:-2]) if isinstance(positions, Tensor) else None,
        )
        refusal = _refusal(inputs.shape[:2], mask, positions, options)
        # Spread copies would be outside the loss's graph. GradCache's two passes must agree.
        if "hidden_states" in kind.outputs and (torch.is_grad_enabled() or stack.decoder.training):
            refusal = "the call asks for every layer's hidden states, which may need gradients"
        if setting("output_attentions"):
            refusal = "the call asks for the attention weights"
        return cls(stack, inputs, mask, positions, options, kind, refusal)

    def run(self, stock: Callable[..., Any], **changes: Any) -> Any:
        name = "input_ids" if self.inputs.ndim == 2 else "inputs_embeds"
        inputs = {name: self.inputs, "attention_mask": self.mask, "position_ids": self.positions}
        settings = {"use_cache": self.kind.cache is not None, "return_dict": True}
        with decided():
            return stock(**inputs | self.options | settings | changes)

    def as_asked(self, output: Any) -> Any:
        as_dict = self.options.get("return_dict", self.stack.entry.config.return_dict)
        return output if as_dict else output.to_tuple()

    def run_packed(
        self, stock: Callable[..., Any], placeholder: Placeholder, embed_first: bool
    ) -> Any:
        """The output, still for the distinct tokens. With `embed_first`, hooks see the batch."""
        rectangle, (batch, length) = placeholder.rectangle, self.inputs.shape[:2]
        entry, decoder = self.stack
        inputs = entry.get_input_embeddings()(self.inputs) if embed_first else self.inputs
        if self.positions is None:
            positions = rectangle.kept[None] % length
        else:
            every = self.positions.expand(*self.positions.shape[:-2], batch, length).flatten(-2)
            positions = every.index_select(-1, rectangle.kept.to(every.device)).unsqueeze(-2)
        packed = dataclasses.replace(self, inputs=rectangle.pack(inputs), positions=positions)
        cache = {self.kind.cache: _PackedCache.empty(decoder.config)} if self.kind.cache else {}
        with renamed_attention(entry), renamed_attention(decoder):
            return packed.run(stock, attention_mask=placeholder, **cache)

    def spread(self, output: Any, rectangle: Rectangle) -> Any:
        """The stack's output, changed in place to what the ordinary pass would give."""
        known: dict[int, Any] = {}
        if not set(self.kind.outputs) <= output.keys():
            raise Unsupported("the stack does not return all the outputs that are asked for")
        for name, value in list(output.items()):
            if value is not vars(self.stack.entry).get(name):  # or it is left from an earlier call
                output[name] = self._spread(value, rectangle, known)
        return output

    def _spread(self, value: Any, rectangle: Rectangle, known: dict[int, Any]) -> Any:
        """Not a closure, whose cycle would hold the outputs until a garbage collection."""
        if value is None:
            return None
        if type(value) in (tuple, list):
            return type(value)(self._spread(item, rectangle, known) for item in value)
        if type(value) is DynamicCache:
            return _PackedCache.spread(value, self.stack.decoder.config, rectangle)
        count, shape = len(rectangle.kept), value.shape if isinstance(value, Tensor) else ()
        if id(value) not in known and shape[:2] == (1, count):
            known[id(value)] = value, rectangle.spread(value)
        elif id(value) not in known and len(shape) == 2 and shape[0] == count:
            known[id(value)] = value, rectangle.spread(value[None]).flatten(0, 1)
        elif id(value) not in known:
            raise Unsupported("the model returns something that is not one value a token")
        return known[id(value)][1]


def _refusal(shape: torch.Size, mask: Any, positions: Any, options: dict[str, Any]) -> str | None:
    if unknown := options.keys() - (PASSED_ALONG - {"cache_position"}):
        return f"the call has the argument {min(unknown)}"
    if mask is not None and not (_is_plain(mask) and mask.shape == shape):
        return "the attention mask is not a 2D padding mask"
    if positions is not None and not (
        _is_plain(positions)
        and positions.ndim in (2, 3)
        and positions.shape[-2:] in (shape, (1, shape[1]))
        and not positions.is_floating_point()
    ):
        return "the position ids are of an unusual kind"
    return None


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and not (value.is_meta or value.is_nested)


class _PackedCache:
    """Most callers leave `use_cache` on and never read the cache, but it is right for any who do.

    Mixers that run on the rectangle fill their layers of it as they always do.
    """

    PLAIN = (DynamicLayer, DynamicSlidingWindowLayer)

    @classmethod
    def empty(cls, config: Any) -> DynamicCache:
        """It has no sliding windows, which would drop other rows' tokens."""
        cache = DynamicCache(config=config)
        for index, layer in enumerate(cache.layers):
            if type(layer) in cls.PLAIN:
                cache.layers[index] = DynamicLayer()
            elif isinstance(layer, CacheLayerMixin):
                raise Unsupported("the model's cache is of a special kind; pass use_cache=False")
        return cache

    @classmethod
    def spread(cls, cache: DynamicCache, config: Any, rectangle: Rectangle) -> DynamicCache:
        layers: list[Any] = DynamicCache(config=config).layers
        for index, layer in enumerate(layers):
            if type(layer) in cls.PLAIN:
                packed: Any = cache.layers[index]
                cache.layers[index] = layer
                if packed.is_initialized:
                    states = (each.transpose(1, 2) for each in (packed.keys, packed.values))
                    layer.update(*(rectangle.spread(each).transpose(1, 2) for each in states))
        return cache
