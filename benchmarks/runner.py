"""Runs layer cases: the contenders prepare at once, then take turns on the device."""

import collections
import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import contenders
from benchmarks.cases import Case
from benchmarks.records import Record
from benchmarks.workers import Failure, RestartingWorker, Worker

ROUNDS = 5
# The share of the cores that compiles each contender's Triton kernels before the timing starts.
COMPILERS = {contenders.SAFEQ: 1 / 4, contenders.TRITON: 1 / 3, contenders.UNSLOTH: 1 / 8}

Wanted = Callable[[str, str], bool]


def run(
    cases: Sequence[Case], device: torch.device, wanted: Wanted, deadline: float
) -> Generator[list[Record], None, None]:
    """The records of one case after another."""
    names = contenders.available(device)
    entries = {
        case: [n for n in names if contenders.takes_part(n, case) and wanted(case.label, n)]
        for case in cases
    }
    with contextlib.ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(64))
        workers: dict[tuple[str, bool], RestartingWorker] = {}

        def worker(name: str, case: Case) -> RestartingWorker:
            key = name, contenders.waits_for_host(name, case)  # the profiler gets its own process
            if key not in workers:
                workers[key] = cleanup.enter_context(contextlib.closing(_start(name, device)))
            return workers[key]

        teams = {case: {name: worker(name, case) for name in entries[case]} for case in cases}
        if device.type == "cuda":
            _compile_in_parallel(teams, device, threads, deadline)
        for started in workers.values():  # no import may run beside a timing
            with contextlib.suppress(Failure):
                started.wait_until_ready()
        for case, team in teams.items():
            if team and time.monotonic() < deadline:
                yield _contest(case, team, threads)


def _start(contender: str, device: torch.device) -> RestartingWorker:
    return RestartingWorker(lambda: Worker(contender, "benchmarks.bench:Bench", device))


def _contest(
    case: Case, team: dict[str, RestartingWorker], threads: ThreadPoolExecutor
) -> list[Record]:
    preparing = {name: threads.submit(team[name].call, "prepare", case) for name in team}
    failures = {name: error for name, job in preparing.items() if (error := job.exception())}
    samples: dict[str, list[float]] = {name: [] for name in team}
    order = collections.deque(team)
    for _ in range(ROUNDS):
        order.rotate()  # a card that throttles slows whoever comes last
        for name in order:
            if name not in failures:
                try:
                    samples[name].append(team[name].call("sample"))
                except Failure as failure:
                    failures[name] = failure

    def record(name: str) -> Record:
        if name in failures:
            return Record(case.group, case.label, name, failure=str(failures[name]))
        error, facts = preparing[name].result()
        us = statistics.median(samples[name])
        return Record(case.group, case.label, name, us, error, facts=facts)

    return [record(name) for name in team]


def _compile_in_parallel(
    teams: dict[Case, dict[str, RestartingWorker]],
    device: torch.device,
    threads: ThreadPoolExecutor,
    deadline: float,
) -> None:
    """Fill Triton's cache on disk from many processes, each taking one layer's cases at a time."""

    def drain(worker: RestartingWorker, queue: collections.deque[list[Case]]) -> None:
        with contextlib.suppress(IndexError):
            while time.monotonic() < deadline:
                for case in queue.popleft():
                    with contextlib.suppress(Failure):  # it is met again, and recorded, later
                        worker.call("warm", case)

    with contextlib.ExitStack() as cleanup:
        jobs = []
        for name, share in COMPILERS.items():
            own = [case for case, team in teams.items() if name in team and case.group != "merge"]
            layers = itertools.groupby(own, lambda case: case._replace(rows=0))
            queue = collections.deque(list(same) for _, same in layers)
            if not queue:
                continue
            count = min(int(share * (os.cpu_count() or 1)), len(queue) - 1)
            extras = [contextlib.closing(_start(name, device)) for _ in range(count)]
            for worker in [teams[own[0]][name], *map(cleanup.enter_context, extras)]:
                jobs.append(threads.submit(drain, worker, queue))
        for job in jobs:
            job.result()
