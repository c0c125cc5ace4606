"""Replays the decode step under transformers' own generate(), which keeps its loop and options."""

import contextvars
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.generation import GenerationMode

from safeq.graphs import capture
from safeq.graphs.cache import GraphCache, ReplayCounts, cache_length
from safeq.graphs.capture import NotReplayable
from safeq.graphs.decode_step import StepGraph, StepInputs
from safeq.graphs.key import State, surroundings
from safeq.graphs.kv_cache import KeyValueStore, capacity_for, require_ordinary
from safeq.private.transformers import PREPARE_CACHE, STOPPING_CRITERIA

# The user's code that runs between tokens, and so could change the model.
_CALLBACKS = ("logits_processor", "stopping_criteria", "streamer", "prefix_allowed_tokens_fn")

_current: contextvars.ContextVar["_Run | None"] = contextvars.ContextVar("run", default=None)


class Generation:
    """The hooks on one generating model. Each is given the `stock` method that it replaces."""

    def __init__(self, model: Any, counts: ReplayCounts) -> None:
        self.model, self.counts = model, counts
        self.auto = False  # replay only where that pays and is safe
        self._busy = threading.Lock()
        self.free()

    def hooks(self) -> dict[str, Callable[..., Any]]:
        """By the name of the model's method."""
        return {
            "generate": self.generate,
            PREPARE_CACHE: self.prepare_cache,
            STOPPING_CRITERIA: self.stopping_criteria,
            # The sampling loop looks this up on the instance for its step. `model(...)` never does.
            "__call__": self.step,
        }

    def free(self) -> None:
        self._graphs: _StepGraphs | None = None
        self._recorders: dict[torch.device, capture.Recorder] = {}

    def make_room(self) -> None:
        """Drop the key-value storage and the graphs on it. A call under way keeps its own."""
        self._graphs = None

    def generate(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with its decode step replayed."""
        if self._is_idle():
            return stock(*args, **kwargs)
        run = _Run(self, len(args) > 2 or any(kwargs.get(name) is not None for name in _CALLBACKS))
        owner = self._busy.acquire(blocking=False)
        if not owner:
            run.refusal = "another generate() call is using the graphs"
        elif kwargs.get("custom_generate") is not None:
            run.refusal = "the call brings its own decoding loop"
        token = _current.set(run)
        try:
            output = stock(*args, **kwargs)
            run.check_that_it_was_hooked()
            return output
        finally:
            _current.reset(token)
            try:
                run.finish()
            finally:
                if owner:
                    self._busy.release()

    def prepare_cache(
        self,
        stock: Any,
        /,
        config: Any,
        model_kwargs: Any,
        mode: GenerationMode,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if run := self._run():
            run.max_length = config.max_length
            if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
                run.refusal = f"the call uses {mode.value.replace('_', ' ')}"
            elif config.is_assistant:
                run.refusal = "the model drafts for assisted generation"
        elif not self._is_idle():
            self.counts.eager["generate() was called past safeq's hook on the model"] += 1
        return stock(config, model_kwargs, mode, *args, **kwargs)

    def stopping_criteria(self, stock: Any, /, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        criteria = stock(*args, **kwargs)
        run = self._run()
        return StoppingCriteriaList([*criteria, run]) if run else criteria

    def step(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = None if args else self._run()
        if run and not run.refusal:
            try:
                if self._graphs is None:
                    self._graphs = _StepGraphs(self.model, self.counts, self._recorders)
                output = run.step(self._graphs, kwargs)
            except NotReplayable as reason:
                run.refusal = str(reason)
            else:
                self.counts.replayed += 1
                return output
        return stock(*args, **kwargs)

    def _is_idle(self) -> bool:
        return self.auto and not next(self.model.parameters()).is_cuda

    def _run(self) -> "_Run | None":
        run = _current.get()
        return run if run and run.generation is self else None


class _StepGraphs:
    """What outlives a generate() call."""

    def __init__(
        self, model: Any, counts: ReplayCounts, recorders: dict[torch.device, capture.Recorder]
    ) -> None:
        self.captured: GraphCache[StepGraph] = GraphCache(model, counts)
        self.store = KeyValueStore(on_move=self.captured.clear)
        self._recorders = recorders

    def recorder(self, device: torch.device) -> capture.Recorder:
        if device not in self._recorders:
            self._recorders[device] = capture.recorder_for(device)
        return self._recorders[device]

    def fetch(self, state: State, inputs: StepInputs, position: int) -> StepGraph:
        length, recorder = cache_length(position + 1), self.recorder(inputs.device)
        reader, store = self.captured.reader, self.store
        return self.captured.fetch(
            state,
            (surroundings(inputs.device), inputs.key, store.layout, length),
            lambda guarded: StepGraph(reader, inputs, store, length, recorder, guarded),
        )


class _Run(StoppingCriteria):
    """One generate() call.

    It is also a stopping criterion that never stops, because that is the first place to see a new
    token. It launches the next step from there, on a side stream, so that the GPU works while
    generate() waits for its own answer and prepares that step. If the step's inputs then turn out
    different from the guess, the step is simply replayed again.
    """

    def __init__(self, generation: Generation, has_callbacks: bool) -> None:
        self.generation, self.has_callbacks = generation, has_callbacks
        self.refusal: str | None = None
        self.max_length = 0
        self._tokens = self._new_tokens = 0
        self._graphs: _StepGraphs | None = None
        self._recorder: capture.Recorder | None = None
        self._state: State | None = None
        self._cache: weakref.ref[Any] | None = None
        self._latest: StepGraph | None = None
        self._position = 0  # that the next step writes
        self._ahead = False

    def step(self, graphs: _StepGraphs, keywords: dict[str, Any]) -> Any:
        graphs = self._graphs = self._graphs or graphs
        ahead, latest, self._ahead, self._latest = self._ahead, self._latest, False, None
        inputs = StepInputs(keywords)
        recorder = self._recorder = graphs.recorder(inputs.device)
        if self._state is None or self.has_callbacks:
            self._state = graphs.captured.reader.state()
        cache, store = inputs.cache, graphs.store
        if self._cache is None or not store.backs(cache) or self._position == store.capacity:
            recorder.follow()
            self._adopt(store, cache)
            ahead = False
        inputs.require_one_token(self._position)
        graph = graphs.fetch(self._state, inputs, self._position)
        # Comparing waits for the current stream, so it comes before that waits for the guess.
        guessed = ahead and graph is latest and graph.has_loaded(inputs)
        recorder.follow()
        if not guessed:
            if self.has_callbacks or graph is not latest:
                graph.dora_scales.refresh()
            graph.load(inputs, self._position)
            graph.replay()
        self._position += 1
        self._latest = graph
        store.publish(cache, self._position)
        return graph.output(inputs)

    def _adopt(self, store: KeyValueStore, cache: Any) -> None:
        require_ordinary(cache)
        if self._cache and self._cache() is not cache:
            self._release()
        self._cache, self._position = weakref.ref(cache), cache.get_seq_length()
        longest = self._position + self.max_length - self._tokens
        store.adopt(cache, capacity_for(self._position + 1, longest))

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        graph, self._tokens = self._latest, input_ids.shape[1]
        self._new_tokens += 1
        if (
            graph is not None
            and self._recorder is not None
            and not self._ahead
            and not graph.is_random  # a wasted guess would use up random numbers
            and self._position < graph.length
            and self._tokens < self.max_length
        ):
            graph.advance(input_ids[:, -1:])
            with self._recorder.aside():
                if self.has_callbacks:
                    graph.dora_scales.refresh()
                graph.replay()
            self._ahead = True
        return False

    def check_that_it_was_hooked(self) -> None:
        """The first token comes from the prompt's pass, and every other one takes a step."""
        if not self.refusal and self._graphs is None and self._new_tokens != 1:
            self.refusal = (
                "the generation loop did not go through safeq's hook, as when it compiles the step "
                "or is the model's own"
            )

    def finish(self) -> None:
        if self._recorder is not None:
            self._recorder.follow()
        self._release()
        if self.refusal:
            self.generation.counts.eager[self.refusal] += 1

    def _release(self) -> None:
        cache = self._cache() if self._cache else None
        if cache is not None and self._graphs is not None:
            self._graphs.store.release(cache)
