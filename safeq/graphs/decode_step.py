"""generate()'s one-token step, captured for one batch size and one bucket of cache lengths."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from safeq import ops
from safeq.backends.adapter import Adapter
from safeq.backends.specs import ComputeDtypes
from safeq.fuse.decode import attend, lean_step
from safeq.graphs import validation
from safeq.graphs.capture import NotReplayable, Recorder
from safeq.graphs.key import StateReader
from safeq.graphs.kv_cache import CacheStore, disposable, length_of
from safeq.graphs.objects import PLAIN
from safeq.ops.dora import holder
from safeq.private.torch import add_to_each
from safeq.weights import QuantizedWeight

# The eager step attends over a different length, so 16-bit rounding differs in every layer.
TOLERANCE = 0.1
_MASK = "attention_mask"
_POSITIONS = ("position_ids", "cache_position")


class StepInputs:
    """The keyword arguments of one step."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.keywords = keywords
        self.tensors: dict[str, Tensor] = {}
        self.cache_name = ""  # transformers has renamed it
        layout: list[Hashable] = []
        for name, value in keywords.items():
            if isinstance(value, Cache):
                self.cache_name = name
            elif type(value) is Tensor:
                self.tensors[name] = value
                layout.append(
                    (name, value.shape[:-1] if name == _MASK else value.shape, value.dtype)
                )
            elif not isinstance(value, PLAIN):
                raise NotReplayable(f"the step's argument {name} is a {type(value).__name__}")
            elif value and name.startswith("output_"):
                raise NotReplayable(f"the call asks for {name}")
            else:
                layout.append((name, value))
        self.key: Hashable = tuple(layout)
        if not self.cache_name:
            raise NotReplayable("the call does not use a key-value cache")
        if "position_ids" not in self.tensors or "input_ids" not in self.tensors:
            raise NotReplayable("the model's step does not take input_ids and position_ids")
        self.cache = keywords[self.cache_name]
        self.device = self.tensors["input_ids"].device

    def require_one_token(self, position: int) -> None:
        mask = self.tensors.get(_MASK)
        if self.tensors["input_ids"].shape[1:] != (1,):
            raise NotReplayable("the step takes more than one token")
        if mask is not None and mask.shape[1:] != (position + 1,):
            raise NotReplayable("the attention mask does not have one column for each token")
        if any(tensor.device != self.device for tensor in self.tensors.values()):
            raise NotReplayable("the step's inputs are spread over several devices")


class StepGraph:
    """Building it captures the step, and checks a replay against transformers' own eager step.

    A replay writes one position of the keys and values, which does no harm if it is repeated. It
    also advances any recurrent state, which building the graph leaves as it was.
    It reads DoRA's scales from `dora_scales`, which whoever replays it must keep fresh.
    """

    def __init__(
        self,
        reader: StateReader,
        inputs: StepInputs,
        store: CacheStore,
        length: int,
        recorder: Recorder,
        guarded: bool,
        fuse: bool,
    ) -> None:
        self.length, self.dora_scales = length, DoraScales()
        model, generator = reader.root, recorder.generator
        reader.require_device(inputs.device)
        recorder.follow()
        with validation.isolation(generator), store.states.preserved() as rewind:
            self._position = torch.zeros((), dtype=torch.long, device=inputs.device)
            self._inputs = {
                name: tensor.new_empty((len(tensor), length) if name == _MASK else tensor.shape)
                for name, tensor in inputs.tensors.items()
            }
            start = generator.get_state()
            with validation.steady_buffers(model):
                eager = model(**inputs.keywords | {inputs.cache_name: disposable(inputs.cache)})
            expected = {"logits": eager.logits} | store.states.values()
            self.is_random = not torch.equal(generator.get_state(), start)
            for name in eager.keys() - {"logits", inputs.cache_name, "rope_deltas"}:
                raise NotReplayable(f"the step returns {name}")
            self._output_type, self._logits = type(eager), torch.empty_like(eager.logits)
            bucket = store.bucket(inputs.cache, length, self._position)
            cache = {inputs.cache_name: bucket}

            def step() -> None:
                fused = lean_step() if fuse else contextlib.nullcontext()
                with _one_token_attention(fuse), self.dora_scales.in_use(), fused:
                    self._logits.copy_(model(**inputs.keywords | self._inputs | cache).logits)

            self.load(inputs, length_of(inputs.cache))
            rewind()
            step()  # it tests kernels, and cuDNN plans its attention, which a capture cannot
            if guarded:
                validation.require_no_host_access(inputs.device, step)
            store.states.require_in_place(bucket)
            with validation.capture_of(reader):
                self.replay = recorder.capture(step).replay
                self.dora_scales.capture(recorder)
            self._logits.zero_()
            rewind()
            generator.set_state(start)
            self.dora_scales.refresh()
            self.replay()
            actual = {"logits": self._logits} | store.states.values()
            validation.require_agreement(actual, expected, TOLERANCE)

    def load(self, inputs: StepInputs, position: int) -> None:
        self._position.fill_(position)
        for name, tensor in inputs.tensors.items():
            if name == _MASK:  # causality hides the later columns until their turn
                self._inputs[name].fill_(1)
            self._part(name, tensor).copy_(tensor)

    def advance(self, tokens: Tensor) -> None:
        """Load the inputs that the next step will most likely have."""
        self._inputs["input_ids"].copy_(tokens)
        counters = [self._inputs[name] for name in _POSITIONS if name in self._inputs]
        add_to_each([self._position, *counters], 1)

    def has_loaded(self, inputs: StepInputs) -> bool:
        return all(torch.equal(self._part(name, t), t) for name, t in inputs.tensors.items())

    def output(self, inputs: StepInputs) -> Any:
        return self._output_type(logits=self._logits.clone(), **{inputs.cache_name: inputs.cache})

    def _part(self, name: str, tensor: Tensor) -> Tensor:
        static = self._inputs[name]
        return static[:, : tensor.shape[1]] if name == _MASK else static


class DoraScales:
    """Buffers that a step's graph reads, and a graph of their own that fills them.

    The scales read every weight, and rarely change between two steps.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}
        self._sources: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Layers take their scales from the buffers. Its first use must be outside a capture."""
        token = holder.set(self._buffer)
        try:
            yield
        finally:
            holder.reset(token)

    def capture(self, recorder: Recorder) -> None:
        def fill() -> None:
            for buffer, compute in self._sources:
                buffer.copy_(compute())

        if self._sources:
            self._graph = recorder.capture(fill)
        self._sources = []

    def refresh(self) -> None:
        if self._graph is not None:
            self._graph.replay()

    def _buffer(self, weight: QuantizedWeight, adapter: Adapter, math: ComputeDtypes) -> Tensor:
        key = weight, math, id(adapter.A), id(adapter.B), id(adapter.magnitude)
        if key not in self._buffers:
            compute = partial(ops.dora_scale, weight, adapter, math)
            token = holder.set(None)
            try:
                self._buffers[key] = compute().clone()
            finally:
                holder.reset(token)
            self._sources.append((self._buffers[key], compute))
        return self._buffers[key]


@contextlib.contextmanager
def _one_token_attention(fuse: bool) -> Iterator[None]:
    """Replace transformers' attention and mask functions by forms that suit a captured step.

    Both compute what the originals do, so other threads may meet them.
    """
    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    with (
        _replaced(ALL_ATTENTION_FUNCTIONS, "sdpa", sdpa_attention_forward, _GroupedAttention(fuse)),
        _replaced(masks, "eager", masking_utils.eager_mask, _additive_mask),
    ):
        yield


@contextlib.contextmanager
def _replaced(
    registry: Any, name: str, stock: Callable[..., Any], replacement: Callable[..., Any]
) -> Iterator[None]:
    if registry[name] is not stock:
        yield
        return
    registry[name] = replacement  # shadows the registered function until it is deleted
    try:
        yield
    finally:
        del registry[name]


class _GroupedAttention:
    """Attends with the query heads of a group as the rows of one query.

    Given a mask, transformers would copy the keys and values once for each head of the group, and
    torch would turn the mask into a bias in every layer.
    """

    def __init__(self, fuse: bool) -> None:
        self._fuse = fuse
        self._biases: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __call__(
        self,
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        batch, heads, length, channels = query.shape
        mask, group = attention_mask, heads // key.shape[1]
        if (
            mask is None
            or (length, mask.ndim, mask.shape[1], mask.dtype) != (1, 4, 1, torch.bool)
            or options.get("position_bias") is not None
        ):
            return sdpa_attention_forward(module, query, key, value, mask, **options)
        if self._fuse and not options.get("dropout"):
            fused = attend(query, key, value, mask, options.get("scaling"))
            if fused is not None:
                return fused, None
        identity = id(mask), group, query.dtype
        if identity not in self._biases:
            bias = query.new_full((len(mask), 1, group, mask.shape[3]), -torch.inf)
            self._biases[identity] = mask, bias.masked_fill_(mask, 0)
        output = torch.nn.functional.scaled_dot_product_attention(
            query.reshape(batch, key.shape[1], group, channels),
            key,
            value,
            attn_mask=self._biases[identity][1],
            dropout_p=options.get("dropout", 0.0),
            scale=options.get("scaling"),
        )
        return output.reshape(batch, 1, heads, -1).contiguous(), None


def _additive_mask(*args: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """transformers 5.17 copies a zero from the host here, which a capture forbids."""
    options["allow_is_causal_skip"] = False
    visible = masking_utils.sdpa_mask(*args, **options)
    if visible is None:
        return None
    bias = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    return bias.masked_fill_(visible, 0)
