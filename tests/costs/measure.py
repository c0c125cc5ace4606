"""Counts one model's costs, on a virtual device whose kernels do nothing. It prints JSON lines."""

import gc
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch

from benchmarks import contenders
from benchmarks.models import loaders
from benchmarks.models.cases import MODELS, ModelCase
from benchmarks.models.session import GIB, Session
from safeq.backends import disabled, self_test
from safeq.backends.memory import idle_in_pools
from safeq.graphs import training, validation
from safeq.ops import autotune
from tests.costs.table import CASES, SETTINGS, TOKEN, Cost
from tests.virtual_gpu import device

GPU = torch.device("cuda", 0)
TOKENS = 4
# The largest results that get values: for checks of a model's state; for ids, masks and routing.
LOADING, RUNNING = dict(floats=2**16, integers=2**14), dict(floats=0, integers=2**20)


def trust_kernels() -> None:
    """Without values no check of a kernel or a graph would pass. No timing would repeat."""
    mock.patch.object(self_test, "run", lambda *_: None).start()
    mock.patch.object(validation, "require_agreement", lambda *_: None).start()
    mock.patch.object(training, "padding_is_invisible", lambda *_: True).start()
    mock.patch.object(
        autotune.Autotuned, "_time", lambda *_: autotune.AutotuneResult(0, "assumed")
    ).start()


def counted(work: Callable[[], object]) -> list[float]:
    """Launches, graphs, waits and the host's milliseconds."""
    torch.cuda.synchronize()  # or the CPU would compute earlier operators' values in this time
    before, start = device.counts(), time.process_time()
    work()
    counts = [now - then for now, then in zip(device.counts(), before, strict=True)]
    return [*counts, 1000 * (time.process_time() - start)]


class CountingSession(Session):
    """The benchmark's model, batch, step and generation."""

    def cost(self, contender: str, case: str) -> Cost:
        self.contender, (batch, length) = contender, CASES[case]
        self.model.train(case != TOKEN)
        if "uncheckpointed" in contender:
            self.model.gradient_checkpointing_disable()
        else:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        device.compute_at_most(**LOADING)
        self._patch(options=False)  # which frees the last case's graphs
        self._patch(options=True)
        self.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        device.compute_at_most(**RUNNING)
        torch.cuda.reset_peak_memory_stats()
        if case == TOKEN:  # the difference leaves the prompt out
            generate = partial(self._generate, ModelCase(case, "tokens", (), batch, length))
            generate(2 + TOKENS)
            short, long = (counted(partial(generate, count)) for count in (2, 2 + TOKENS))
            *counts, host = ((b - a) / TOKENS for a, b in zip(short, long, strict=True))
        else:
            step = partial(self._stepper(), self._batch([length] * batch))
            for _ in range(3 if "memory" in contender else 1):  # a budget first measures
                step()
            *counts, host = counted(step)
        peak = torch.cuda.max_memory_allocated() + idle_in_pools(GPU.index)
        launches, graphs, waits = map(round, counts)
        return Cost(launches, graphs, waits, round(peak / GIB, 2), round(host))


def main(model: str) -> None:
    trust_kernels()
    session = None
    for contender, (_, cases) in SETTINGS.items():
        if session is None or contenders.is_ours(contender) != contenders.is_ours(
            session.contender
        ):
            session = CountingSession(contender, GPU)
            gc.collect()
            device.compute_at_most(**LOADING)
            session.model = loaders.build(contender, MODELS[model], GPU)
        for case in cases:
            try:
                cost = session.cost(contender, case)
            except torch.OutOfMemoryError:
                cost = None
            print(json.dumps([contender, case, cost]), flush=True)
    if faults := disabled():
        sys.exit(f"Kernels did not build, so the counts are not safeq's: {faults}")


if __name__ == "__main__":
    main(sys.argv[1])
