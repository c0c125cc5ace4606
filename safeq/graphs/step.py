"""generate()'s one-token step, captured for one batch size and one bucket of cache lengths."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch
from transformers.cache_utils import Cache

from safeq.graphs import attention, validation
from safeq.graphs.capture import Recorder
from safeq.graphs.gains import HeldGains
from safeq.graphs.host_access import refusing_host_access
from safeq.graphs.key_values import KeyValueStore, disposable
from safeq.graphs.ledger import NotReplayable
from safeq.graphs.objects import PLAIN
from safeq.graphs.state import StateReader
from safeq.private.torch import add_to_each

# The eager step attends over a different length, so 16-bit rounding differs in every layer.
TOLERANCE = 0.1
_MASK = "attention_mask"
_POSITIONS = ("position_ids", "cache_position")


class StepInputs:
    """The keyword arguments of one step."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.keywords = keywords
        self.tensors: dict[str, torch.Tensor] = {}
        self.cache_name = ""  # transformers has renamed it
        layout: list[Hashable] = []
        for name, value in keywords.items():
            if isinstance(value, Cache):
                self.cache_name = name
            elif type(value) is torch.Tensor:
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

    A replay writes one position of the cache and nothing else, so repeating it does no harm.
    It reads DoRA's gains from `gains`, which whoever replays it must keep fresh.
    """

    def __init__(
        self,
        reader: StateReader,
        inputs: StepInputs,
        store: KeyValueStore,
        length: int,
        recorder: Recorder,
        guarded: bool,
    ) -> None:
        self.length, self.gains = length, HeldGains()
        model, generator = reader.root, recorder.generator
        reader.require_device(inputs.device)
        recorder.follow()
        with validation.isolation(generator):
            self._position = torch.zeros((), dtype=torch.long, device=inputs.device)
            self._inputs = {
                name: tensor.new_empty((len(tensor), length) if name == _MASK else tensor.shape)
                for name, tensor in inputs.tensors.items()
            }
            start = generator.get_state()
            with validation.steady_buffers(model):
                eager = model(**inputs.keywords | {inputs.cache_name: disposable(inputs.cache)})
            self.is_random = not torch.equal(generator.get_state(), start)
            for name in eager.keys() - {"logits", inputs.cache_name, "rope_deltas"}:
                raise NotReplayable(f"the step returns {name}")
            self._output_type, self._logits = type(eager), torch.empty_like(eager.logits)
            cache = {inputs.cache_name: store.bucket(length, self._position)}

            def step() -> None:
                with attention.for_one_token(), self.gains.in_use():
                    self._logits.copy_(model(**inputs.keywords | self._inputs | cache).logits)

            self.load(inputs, inputs.cache.get_seq_length())
            with refusing_host_access(inputs.device) if guarded else contextlib.nullcontext():
                step()  # cuDNN plans its attention for each new shape, which a capture cannot
            with validation.capture_of(reader):
                self.replay = recorder.capture(step).replay
                self.gains.capture(recorder)
            self._logits.zero_()
            generator.set_state(start)
            self.gains.refresh()
            self.replay()
            validation.require_agreement(
                {"logits": self._logits}, {"logits": eager.logits}, TOLERANCE
            )

    def load(self, inputs: StepInputs, position: int) -> None:
        self._position.fill_(position)
        for name, tensor in inputs.tensors.items():
            if name == _MASK:  # causality hides the later columns until their turn
                self._inputs[name].fill_(1)
            self._part(name, tensor).copy_(tensor)

    def advance(self, tokens: torch.Tensor) -> None:
        """Load the inputs that the next step will most likely have."""
        self._inputs["input_ids"].copy_(tokens)
        counters = [self._inputs[name] for name in _POSITIONS if name in self._inputs]
        add_to_each([self._position, *counters], 1)

    def has_loaded(self, inputs: StepInputs) -> bool:
        return all(torch.equal(self._part(name, t), t) for name, t in inputs.tensors.items())

    def output(self, inputs: StepInputs) -> Any:
        return self._output_type(logits=self._logits.clone(), **{inputs.cache_name: inputs.cache})

    def _part(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        static = self._inputs[name]
        return static[:, : tensor.shape[1]] if name == _MASK else static
