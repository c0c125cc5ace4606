"""Runs cases. Contenders take turns in rounds, but whole models' come one after another."""

import collections
import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import contenders
from benchmarks.layers import catalog
from benchmarks.layers.cases import EXPERT_GROUPS, Case
from benchmarks.models.cases import ModelCase
from benchmarks.records import Record
from benchmarks.trainers.cases import TrainerCase
from benchmarks.workers import Failure, Worker

ROUNDS, TRAINER_ROUNDS = 5, 2
CASE_SECONDS = 3  # no round starts later: on a CPU, one call can take longer

Wanted = Callable[[str, str, str], bool]  # of a group, a case's label and a contender


def run_layers(
    cases: Sequence[Case], device: torch.device, wanted: Wanted
) -> Iterator[list[Record]]:
    """The records of one case after another."""
    with contextlib.ExitStack() as cleanup:
        workers: dict[tuple[str, str, bool], Worker] = {}

        def worker(name: str, case: Case) -> Worker:
            service = "experts:ExpertBench" if case.group in EXPERT_GROUPS else "bench:Bench"
            profiled = device.type == "cuda" and catalog.waits_for_host(name, case)
            key = name, service, profiled  # the profiler slows its process, so it gets its own
            if key not in workers:
                workers[key] = Worker(name, f"benchmarks.layers.{service}", device)
                cleanup.callback(workers[key].close)
            return workers[key]

        teams = {
            case: {
                name: worker(name, case)
                for name in catalog.entrants(case)
                if wanted(case.group, case.label, name) and contenders.can_run(name, device)
            }
            for case in cases
        }
        for started in workers.values():  # no import may run beside a timing
            started.wait_for_imports()
        # On a GPU the contenders compile side by side. On a CPU each has use for every core.
        threads = ThreadPoolExecutor(len(workers) + 1 if device.type == "cuda" else 1)
        cleanup.callback(threads.shutdown, wait=False, cancel_futures=True)
        for case, team in teams.items():
            if team:
                yield _contest(case, team, threads)


def run_trainers(
    cases: Sequence[TrainerCase], device: torch.device, wanted: Wanted
) -> Iterator[list[Record]]:
    """One contender works at a time, since a step may take most of the device's memory."""
    teams = {
        case: [
            name
            for name in case.contenders
            if wanted(case.group, case.label, name) and contenders.can_run(name, device)
        ]
        for case in cases
    }
    with contextlib.ExitStack() as cleanup:
        threads, workers = cleanup.enter_context(ThreadPoolExecutor(1)), {}
        for name in {name for team in teams.values() for name in team}:
            workers[name] = Worker(name, "benchmarks.trainers.bench:TrainerBench", device)
            cleanup.callback(workers[name].close)
        for worker in workers.values():
            worker.wait_for_imports()
        for case, names in teams.items():
            if team := {name: workers[name] for name in names}:
                yield _contest(case, team, threads, TRAINER_ROUNDS, math.inf)


def _contest(
    case: Case | TrainerCase, team: dict[str, Worker], threads: ThreadPoolExecutor,
    rounds: int = ROUNDS, seconds: float = CASE_SECONDS,
) -> list[Record]:  # fmt: skip
    preparing = {name: threads.submit(team[name].call, "prepare", case) for name in team}
    failures = {name: error for name, job in preparing.items() if (error := job.exception())}
    samples: dict[str, list[float]] = {name: [] for name in team}
    order, start = collections.deque(team), time.monotonic()
    for _ in range(rounds):
        order.rotate()  # a card that throttles slows whoever comes last
        for name in order:
            if name not in failures:
                try:
                    samples[name].append(team[name].call("sample"))
                except Failure as failure:
                    failures[name] = failure
        if time.monotonic() - start > seconds:
            break

    def record(name: str) -> Record:
        if name in failures:
            return Record(case.group, case.label, name, failure=str(failures[name]))
        us = statistics.median(samples[name])
        return Record(case.group, case.label, name, us, **preparing[name].result())

    return [record(name) for name in team]


def run_models(
    cases: Sequence[ModelCase],
    device: torch.device,
    wanted: Wanted,
    measured: Collection[tuple[str, str]] = (),
) -> Iterator[list[Record]]:
    """Each model of each contender in a process. What is not yet `measured` comes first."""
    pairs = [
        (case, name)
        for case in cases
        for name in case.contenders
        if wanted(case.group, case.label, name) and contenders.can_run(name, device)
    ]
    jobs: dict[tuple[str, str, str], list[ModelCase]] = {}
    for case, name in sorted(pairs, key=lambda pair: (pair[0].label, pair[1]) in measured):
        jobs.setdefault((name, case.group, case.model), []).append(case)
    with contextlib.ExitStack() as cleanup:
        workers = [Worker(name, "benchmarks.models.session:Session", device) for name, *_ in jobs]
        for worker in workers:
            cleanup.callback(worker.close)
        for worker in workers:
            worker.wait_for_imports()
        gradients: dict[str, dict[str, Record]] = collections.defaultdict(dict)
        for worker, ((name, *_), own) in zip(workers, jobs.items(), strict=True):
            for case in own:
                try:
                    records = worker.call("measure", case)
                except Failure as failure:
                    records = [Record(case.group, case.label, name, failure=str(failure))]
                if "gradient" in records[0].facts:
                    gradients[case.label][name] = records[0]
                    records = [
                        _compared(r, gradients[r.case]) for r in gradients[case.label].values()
                    ]
                yield records
            worker.close()


def _compared(record: Record, others: dict[str, Record]) -> Record:
    """With its gradient's distance from peft's in place of the gradient, once peft has run."""
    facts, error = dict(record.facts), None
    gradient = facts.pop("gradient")
    if contenders.PEFT in others and record.contender != contenders.PEFT:
        reference = others[contenders.PEFT].facts["gradient"]
        error = math.dist(gradient, reference) / math.hypot(*reference)
    return dataclasses.replace(record, error=error, facts=facts)
