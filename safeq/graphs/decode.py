"""Replays the decode step under transformers' own generate(), which keeps its loop and options."""

import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.generation import GenerationMode

from safeq.graphs import auto, capture
from safeq.graphs.cache import GraphCache, NotYet, ReplayCounts, cache_length
from safeq.graphs.capture import NotReplayable
from safeq.graphs.decode_step import StepGraph, StepInputs
from safeq.graphs.key import State, surroundings
from safeq.graphs.kv_cache import CacheStore, capacity_for, layout_of, length_of
from safeq.options import Options
from safeq.private.transformers import PREPARE_CACHE, STOPPING_CRITERIA

# The user's code that runs between tokens, and so could change the model.
_CALLBACKS = ("logits_processor", "stopping_criteria", "streamer", "prefix_allowed_tokens_fn")

_current: contextvars.ContextVar["_Run | None"] = contextvars.ContextVar("run", default=None)
_under_way: set["_Run"] = set()  # in all threads
_IDLE_SHARE = 1 / 16  # of the free memory, which "auto" may hold between calls without training


def longest_text() -> int:
    """The length that this thread's generate() call may reach, or 0 outside one."""
    run = _current.get()
    return run.max_length if run else 0


def is_decoding() -> bool:
    """Whether this thread's generate() call is past its prompt."""
    run = _current.get()
    return run is not None and run.new_tokens > 0


class Generation:
    """The hooks on one generating model. Each is given the `stock` method that it replaces."""

    def __init__(self, model: Any, counts: ReplayCounts, room: auto.Room, options: Options) -> None:
        self.model, self.counts, self.room = model, counts, room
        self.is_auto, self.fuse = options.graphs == "auto", options.fuse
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
        if self._graphs and self._graphs.store.nbytes:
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
            with capture.LOCK:  # sampling would fail while another thread captures
                _under_way.add(run)
            output = stock(*args, **kwargs)
            run.check_that_it_was_hooked()
            return output
        finally:
            _current.reset(token)
            _under_way.discard(run)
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
                    self._graphs = _StepGraphs(self, self._recorders)
                output = run.step(self._graphs, kwargs)
            except NotYet:
                self.counts.waited += 1
            except NotReplayable as reason:
                run.refusal = str(reason)
                run.step_aside()
            else:
                self.counts.replayed += 1
                return output
        return stock(*args, **kwargs)

    def _is_idle(self) -> bool:
        return self.is_auto and not next(self.model.parameters()).is_cuda

    def _run(self) -> "_Run | None":
        run = _current.get()
        return run if run and run.generation is self else None


class _StepGraphs:
    """What outlives a generate() call."""

    def __init__(
        self, generation: Generation, recorders: dict[torch.device, capture.Recorder]
    ) -> None:
        cost = auto.DECODING_STEPS if generation.is_auto else 0
        self.captured: GraphCache[StepGraph] = GraphCache(generation.model, generation.counts, cost)
        self.store = CacheStore(on_move=self.captured.drop_graphs)
        self._recorders = recorders

    def recorder(self, device: torch.device) -> capture.Recorder:
        if device not in self._recorders:
            self._recorders[device] = capture.recorder_for(device)
        return self._recorders[device]


class _Run(StoppingCriteria):
    """One generate() call.

    It is also a stopping criterion that never stops, because that is the first place to see a new
    token. It launches the next step from there, on a side stream, so that the GPU works while
    generate() waits for its own answer and prepares that step. If the step's inputs then turn out
    different from the guess, the step is replayed again, from a copy of any recurrent state.
    """

    def __init__(self, generation: Generation, has_callbacks: bool) -> None:
        self.generation, self.has_callbacks = generation, has_callbacks
        self.refusal: str | None = None
        self.max_length = self.new_tokens = self._tokens = 0
        self._graphs: _StepGraphs | None = None
        self._recorder: capture.Recorder | None = None
        self._state: State | None = None
        self._cache: weakref.ref[Any] | None = None
        self._latest: StepGraph | None = None
        self._position = 0  # that the next step writes
        self._ahead = False

    def step(self, graphs: _StepGraphs, keywords: dict[str, Any]) -> Any:
        graphs = self._graphs = self._graphs or graphs
        latest, self._latest = self._latest, None
        try:
            inputs = StepInputs(keywords)
            graph = self._graph_for(graphs, inputs)
            # Comparing waits for the current stream, so it comes before that waits for the guess.
            guessed = self._ahead and graph is latest and graph.has_loaded(inputs)
            self._ahead &= not guessed
        finally:
            self._settle()
        if not guessed:
            if self.has_callbacks or graph is not latest:
                graph.dora_scales.refresh()
            graph.load(inputs, self._position)
            graph.replay()
        self._position += 1
        self._latest = graph
        graphs.store.publish(inputs.cache, self._position)
        return graph.output(inputs)

    def _graph_for(self, graphs: _StepGraphs, inputs: StepInputs) -> StepGraph:
        cache, store, captured = inputs.cache, graphs.store, graphs.captured
        recorder = self._recorder = graphs.recorder(inputs.device)
        is_stored = self._cache is not None and store.backs(cache)
        if not is_stored:
            self._position = length_of(cache)
        inputs.require_one_token(self._position)
        length = cache_length(self._position + 1)
        captured.count((inputs.key, length))
        if self._state is None or self.has_callbacks:
            self._state = captured.reader.state()
        layout = store.layout if is_stored else layout_of(cache)
        call: Hashable = surroundings(inputs.device), inputs.key, layout, length
        if not captured.has(self._state, call):
            self._require_no_other_thread()
        if not is_stored or self._position == store.capacity:
            self._adopt(store, cache, inputs.device)

        def build(guarded: bool) -> StepGraph:
            self._settle()
            with capture.LOCK:
                self._require_no_other_thread()
                reader, fuse = captured.reader, self.generation.fuse
                return StepGraph(reader, inputs, store, length, recorder, guarded, fuse)

        return captured.fetch(self._state, call, build)

    def _require_no_other_thread(self) -> None:
        """A capture takes over torch's generator, from which another call may be sampling."""
        if self.generation.is_auto and len(_under_way) > 1:
            raise NotYet

    def _settle(self) -> None:
        """Wait for the step that was launched ahead, and take it back unless it has been used."""
        if self._recorder is not None:
            self._recorder.follow()
        if self._ahead and self._graphs is not None:
            self._graphs.store.states.restore()
        self._ahead = False

    def _adopt(self, store: CacheStore, cache: Any, device: torch.device) -> None:
        self._settle()
        if self._cache and self._cache() is not cache:
            self._release()
        longest = self._position + self.max_length - self._tokens
        capacity = capacity_for(self._position + 1, longest)
        # This also has the room watch the device, so that a later pass can ask for the memory.
        free = self.generation.room.free(device) + store.nbytes
        if self.generation.is_auto and free < auto.AMPLE * store.bytes_for(cache, capacity):
            raise NotReplayable(auto.SCARCE)
        self._cache = weakref.ref(cache)
        store.adopt(cache, capacity)

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        graph, self._tokens = self._latest, input_ids.shape[1]
        self.new_tokens += 1
        if graph is None or self._recorder is None or self._graphs is None or self._ahead:
            return False
        states = self._graphs.store.states
        if (
            not graph.is_random  # a wasted guess would use up random numbers
            and self._position < graph.length
            and self._tokens < self.max_length
            # A callback could read or edit the state that the guess overwrites.
            and (not states.nbytes or (states.can_be_saved and not self.has_callbacks))
        ):
            graph.advance(input_ids[:, -1:])
            with self._recorder.aside():
                if self.has_callbacks:
                    graph.dora_scales.refresh()
                states.save()
                self._ahead = True
                graph.replay()
        return False

    def check_that_it_was_hooked(self) -> None:
        """The first token comes from the prompt's pass, and every other one takes a step."""
        if not self.refusal and self._graphs is None and self.new_tokens != 1:
            self.refusal = (
                "the generation loop did not go through safeq's hook, as when it compiles the step "
                "or is the model's own"
            )

    def finish(self) -> None:
        self.step_aside()
        if self.refusal:
            self.generation.counts.eager[self.refusal] += 1

    def step_aside(self) -> None:
        """Hand the cache back. Under "auto", also free a storage that others may be short of."""
        self._settle()
        self._release()
        generation, graphs, recorder = self.generation, self._graphs, self._recorder
        if generation.is_auto and self._cache and graphs and recorder:
            # Between training steps it stays, since each of those first asks for what it needs.
            room = generation.room
            stays = room.has_trained or (
                graphs.store.nbytes <= _IDLE_SHARE * room.free(recorder.device)
            )
            if self.refusal or not stays:
                graphs.store.clear()
        self._cache = None

    def _release(self) -> None:
        cache = self._cache() if self._cache else None
        if cache is not None and self._graphs is not None:
            self._graphs.store.release(cache)
