"""Replays the decode step under transformers' own generate(), which keeps its loop and options."""

import contextvars
import threading
import weakref
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.generation import GenerationMode

from safeq.graphs import capture
from safeq.graphs.buckets import cache_length
from safeq.graphs.cache import GraphCache
from safeq.graphs.key_values import KeyValueStore, capacity_for, require_ordinary
from safeq.graphs.ledger import Ledger, NotReplayable
from safeq.graphs.state import State, surroundings
from safeq.graphs.step import StepGraph, StepInputs
from safeq.private import NO_GRAPHS, obstacle
from safeq.private.transformers import PREPARE_CACHE, STOPPING_CRITERIA

# The model's methods that `Generation` shadows, and its own that stand in for them. The sampling
# loop looks `__call__` up on the instance for its decode step; `model(...)` never does.
_SHADOWED = {
    "generate": "generate",
    PREPARE_CACHE: "prepare_cache",
    STOPPING_CRITERIA: "stopping_criteria",
    "__call__": "step",
}
# The user's code that runs between tokens, and so could change the model.
_CALLBACKS = ("logits_processor", "stopping_criteria", "streamer", "prefix_allowed_tokens_fn")

_current: contextvars.ContextVar["_Run | None"] = contextvars.ContextVar("run", default=None)


class Generation:
    """Stands in for a few methods of one generating model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._previous = {name: vars(model)[name] for name in _SHADOWED if name in vars(model)}
        self._start_empty()

    def _start_empty(self) -> None:
        self.ledger = Ledger("generation", "step", "call")
        self._graphs: _StepGraphs | None = None
        self._recorders: dict[torch.device, capture.Recorder] = {}
        self._busy = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "_previous": self._previous}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_empty()  # a copy of the model captures its own graphs

    def attach(self) -> None:
        vars(self.model).update({name: getattr(self, own) for name, own in _SHADOWED.items()})

    def detach(self) -> None:
        self.free()
        for name in _SHADOWED:
            if getattr(vars(self.model).get(name), "__self__", None) is self:
                del vars(self.model)[name]
                if name in self._previous:
                    vars(self.model)[name] = self._previous[name]

    def free(self) -> None:
        self._graphs, self._recorders = None, {}

    def make_room(self) -> None:
        """Drop the key-value storage and the graphs on it. A call under way keeps its own."""
        self._graphs = None

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with its decode step replayed."""
        run = _Run(self, len(args) > 2 or any(kwargs.get(name) is not None for name in _CALLBACKS))
        owner = self._busy.acquire(blocking=False)
        if not owner:
            run.refusal = "another generate() call is using the graphs"
        elif kwargs.get("custom_generate") is not None:
            run.refusal = "the call brings its own decoding loop"
        else:
            run.refusal = obstacle(NO_GRAPHS)
        token = _current.set(run)
        try:
            return self._stock("generate")(*args, **kwargs)
        finally:
            _current.reset(token)
            try:
                run.finish()
            finally:
                if owner:
                    self._busy.release()

    def prepare_cache(
        self, config: Any, model_kwargs: Any, mode: GenerationMode, *args: Any, **kwargs: Any
    ) -> Any:
        if run := self._run():
            run.max_length = config.max_length
            if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
                run.refusal = f"the call uses {mode.value.replace('_', ' ')}"
            elif config.is_assistant:
                run.refusal = "the model drafts for assisted generation"
        prepare = self._stock(PREPARE_CACHE)
        return prepare(config, model_kwargs, mode, *args, **kwargs)

    def stopping_criteria(self, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        criteria = self._stock(STOPPING_CRITERIA)(*args, **kwargs)
        run = self._run()
        return StoppingCriteriaList([*criteria, run]) if run else criteria

    def step(self, *args: Any, **kwargs: Any) -> Any:
        run = None if torch.compiler.is_compiling() or args else self._run()
        if run and not run.refusal:
            try:
                if self._graphs is None:
                    self._graphs = _StepGraphs(self.model, self.ledger, self._recorders)
                output = run.step(self._graphs, kwargs)
            except NotReplayable as reason:
                run.refusal = str(reason)
            else:
                self.ledger.replayed += 1
                return output
        return self._stock("__call__")(*args, **kwargs)

    def _run(self) -> "_Run | None":
        run = _current.get()
        return run if run and run.generation is self else None

    def _stock(self, name: str) -> Any:
        return self._previous.get(name) or getattr(type(self.model), name).__get__(self.model)


class _StepGraphs:
    """What outlives a generate() call."""

    def __init__(
        self, model: Any, ledger: Ledger, recorders: dict[torch.device, capture.Recorder]
    ) -> None:
        self.captured: GraphCache[StepGraph] = GraphCache(model, ledger)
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
        self._tokens = 0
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
                graph.gains.refresh()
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
                    graph.gains.refresh()
                graph.replay()
            self._ahead = True
        return False

    def finish(self) -> None:
        if self._recorder is not None:
            self._recorder.follow()
        self._release()
        if self.refusal:
            self.generation.ledger.eager[self.refusal] += 1

    def _release(self) -> None:
        cache = self._cache() if self._cache else None
        if cache is not None and self._graphs is not None:
            self._graphs.store.release(cache)
