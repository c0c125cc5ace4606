"""Counts one model's costs, on a virtual device whose kernels do nothing. It prints JSON lines."""

import cProfile
import gc
import json
import pstats
import sys
import time
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import safeq
from benchmarks import contenders
from benchmarks.models import loaders
from benchmarks.models.cases import ModelCase
from benchmarks.models.session import GIB, Session
from safeq import blocks
from safeq.backends import disabled, self_test
from safeq.backends.memory import idle_in_pools
from safeq.dedup import stack
from safeq.dedup.readers import PaddingGradients
from safeq.diagnosis import adapters, patch_report
from safeq.graphs import auto, training, validation
from safeq.ops import autotune
from safeq.weights.mxfp4 import Microscaled
from tests.costs import table
from tests.costs.table import CASES, LOADED, MODELS, TOKEN, Cost
from tests.virtual_gpu import device

GPU = torch.device("cuda", 0)
TOKENS = 4
# The largest results that get values: for checks of a model's state; for ids, masks and routing.
LOADING, RUNNING = dict(floats=2**16, integers=2**14), dict(floats=0, integers=2**20)
PACKAGE = str(Path(safeq.__file__).parent)


def trust_kernels() -> None:
    """Without values no check of a kernel or a graph would pass. No timing would repeat."""
    mock.patch.object(self_test, "run", lambda *_: None).start()
    mock.patch.object(validation, "require_agreement", lambda *_: None).start()
    mock.patch.object(training, "padding_is_invisible", lambda *_: True).start()
    mock.patch.object(stack, "check", lambda *_: stack.Verified(None, True)).start()
    mock.patch.object(PaddingGradients, "learn", lambda *_: None).start()
    mock.patch.object(adapters, "_not_finite", lambda _: ()).start()
    mock.patch.object(patch_report, "_trained_values", lambda *_: None).start()
    mock.patch.object(Microscaled, "validate", lambda *_: None).start()
    mock.patch.object(
        autotune.Autotuned, "_time", lambda *_: autotune.AutotuneResult(0, "assumed")
    ).start()


class Replays:
    """Adds up the launches that were captured in each graph that is replayed."""

    def __init__(self) -> None:
        self.launches, self._sizes = 0, weakref.WeakKeyDictionary[Any, int]()
        for name in "capture_begin", "capture_end", "replay":
            self._follow(name, getattr(torch.cuda.CUDAGraph, name))

    def _follow(self, name: str, stock: Callable[..., None]) -> None:
        def method(graph: Any, *args: Any, **kwargs: Any) -> None:
            stock(graph, *args, **kwargs)
            if name == "replay":
                self.launches += self._sizes[graph]
            else:
                before = self._sizes[graph] if name == "capture_end" else 0
                self._sizes[graph] = device.counts().launches - before

        mock.patch.object(torch.cuda.CUDAGraph, name, method).start()


def counted(work: Callable[[], object], replays: Replays) -> list[float]:
    """Launches, graphs, launches in them, waits and the host's milliseconds."""

    def now() -> list[float]:
        launches, graphs, waits = device.counts()
        return [launches, graphs, replays.launches, waits, 1000 * time.process_time()]

    torch.cuda.synchronize()  # or the CPU would compute earlier operators' values in this time
    before = now()
    work()
    return [after - then for after, then in zip(now(), before, strict=True)]


def own_share(work: Callable[[], object]) -> float:
    """The share of the time that is spent in safeq's own functions, without what they call."""
    torch.cuda.synchronize()
    # The profiler follows one thread only.
    with (
        torch.autograd.set_multithreading_enabled(False),
        cProfile.Profile(time.thread_time) as profile,
    ):
        work()
    times = [(place[0], row[2]) for place, row in pstats.Stats(profile).stats.items()]  # type: ignore[attr-defined]
    own = sum(seconds for file, seconds in times if file.startswith(PACKAGE))
    return round(own / sum(seconds for _, seconds in times), 2)


class CountingSession(Session):
    """The benchmark's model, batch, step and generation."""

    def cost(self, contender: str, case: str, replays: Replays) -> Cost:
        self._begin(contender, case)
        lengths, figures = CASES[case], [0.0] * 6
        if case == TOKEN:  # the difference leaves the prompt out
            generate = partial(self._generate, ModelCase(case, "tokens", (), 1, lengths[0]))
            generate(2 + TOKENS + auto.DECODING_STEPS * self._may_replay())

            def least(tokens: int) -> list[float]:
                """Without the work that a layer does only once in many calls."""
                tries = [counted(partial(generate, tokens), replays) for _ in range(3)]
                return list(map(min, *tries))

            short, long = least(2), least(2 + TOKENS)
            figures = [(b - a) / TOKENS for a, b in zip(short, long, strict=True)]
            figures.append(own_share(partial(generate, 2 + TOKENS)))
        elif case != LOADED:
            step = partial(self._stepper(), self._batch(lengths))
            for _ in range(self._warm_up_steps(sum(lengths))):
                step()
            figures = [*counted(step, replays), own_share(step)]
        *counts, host, share = figures
        peak = torch.cuda.max_memory_allocated() + idle_in_pools(GPU.index)
        launches, graphs, in_graphs, waits = map(round, counts)
        return Cost(launches, graphs, in_graphs, waits, round(peak / GIB, 2), round(host), share)

    def _begin(self, contender: str, case: str) -> None:
        self.contender = contender
        self.model.train(case != TOKEN)
        if contender == table.UNCHECKPOINTED:
            self.model.gradient_checkpointing_disable()
        else:
            offload = contender == table.OFFLOADED
            self.model.activation_checkpointing_enable({"use_reentrant": False}, offload=offload)
        device.compute_at_most(**LOADING)
        blocks.remove(self.model)  # which frees the last case's graphs
        self._patch(options=True)
        self.model.zero_grad()
        gc.collect()
        gc.disable()  # a collection would be most of a token's time
        torch.cuda.empty_cache()
        if contender == table.SMALL_CARD:  # as the last of a model's settings
            share = table.SMALL_CARD_GIB * GIB / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(share)
        device.compute_at_most(**RUNNING)
        torch.cuda.reset_peak_memory_stats()

    def _may_replay(self) -> bool:
        options = contenders.patch_options(self.contender)
        return contenders.is_ours(self.contender) and options.get("graphs") is not False

    def _warm_up_steps(self, tokens: int) -> int:
        if self._may_replay() and auto.waits_for_the_host(
            GPU, tokens, self.model.config.hidden_size
        ):
            return auto.BLOCK_CALLS + 2
        return 3 if self.contender == table.MEMORY else 1  # a budget first measures


def main(name: str, *settings: str) -> None:
    trust_kernels()
    session, replays, (_, model, rows) = None, Replays(), MODELS[name]
    if model.format == "mxfp4":  # a stack's tables are checked, and 120b's are long
        LOADING["floats"] = 2**19
    for contender in filter(settings.__contains__, rows):
        if session is None:
            session = CountingSession(contender, GPU)
            device.compute_at_most(**LOADING)
            session.model = loaders.build(contender, model, GPU)
        for case in rows[contender]:
            try:
                cost = session.cost(contender, case, replays)
            except torch.OutOfMemoryError:
                cost = None
            print(json.dumps([contender, case, cost]), flush=True)
    if faults := disabled():
        sys.exit(f"Kernels did not build, so the counts are not safeq's: {faults}")


if __name__ == "__main__":
    main(*sys.argv[1:])
