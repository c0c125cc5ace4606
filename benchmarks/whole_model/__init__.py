"""Training steps and generation on a Llama-3-8B's shape, each contender in its own process.

The processes import and set up side by side, and then take turns for the timings.
"""

import contextlib
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.records import Record
from benchmarks.whole_model import schedule
from benchmarks.whole_model.cases import CASES, REFERENCE, Case
from benchmarks.whole_model.schedule import Wanted
from benchmarks.workers import Failure, Worker

TIMEOUT = 180.0  # seconds for a contender's set-up, and for each of its cases
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "2"}


def run(
    device: torch.device,
    quick: bool,
    wanted: Wanted,
    deadline: float = math.inf,
    *,
    logs: Path | None = None,
    profiled: Wanted = lambda case, contender: False,
    timeout: float = TIMEOUT,
) -> Iterator[Record]:
    """Yield each record as soon as it is taken. `logs` keeps the processes' output and profiles."""
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = (logs or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)

        def start(contender: str, cases: list[Case]) -> Worker:
            worker = Worker(
                contender,
                "benchmarks.whole_model.session:Session",
                *(cases[0].quantization, device, quick),
                environment=_ENVIRONMENT,
                log=folder / f"{contender}-{cases[0].name.replace(' ', '-')}.log",
                cwd=Path(scratch),  # Unsloth writes caches to the working directory
            )
            stack.callback(worker.close)
            return worker

        waves = [
            {start(contender, cases): cases for contender, cases in wave}
            for wave in schedule.waves(device, wanted)
        ]
        references: dict[str, torch.Tensor] = {}
        for wave in waves:
            if time.monotonic() > deadline:
                return
            yield from _prepare(wave, timeout)
            turns = [(case, worker) for case in CASES for worker in wave if case in wave[worker]]
            for case, worker in turns:
                if time.monotonic() <= deadline:
                    yield _measure(worker, case, references, timeout, deadline)
            for case, worker in turns:
                if profiled(case.name, worker.contender) and time.monotonic() <= deadline:
                    _write_profile(worker, case, folder / "profiles.txt", timeout)
            for worker in wave:
                worker.close()


def _prepare(wave: dict[Worker, list[Case]], timeout: float) -> Iterator[Record]:
    """Set all up at once. One that fails has a failure for each of its cases, and no turns."""
    for worker, cases in wave.items():
        worker.send("prepare", cases)
    for worker, cases in list(wave.items()):
        try:
            worker.receive(timeout)
        except Failure as failure:
            worker.close()
            del wave[worker]
            for case in cases:
                yield Record("model", case.name, worker.contender, failure=f"set-up: {failure}")


def _measure(
    worker: Worker, case: Case, references: dict[str, torch.Tensor], timeout: float, deadline: float
) -> Record:
    try:
        result = worker.call("measure", case, deadline - time.monotonic(), timeout=timeout)
    except Failure as error:
        return Record("model", case.name, worker.contender, failure=str(error))
    if sample := result.pop("sample", None):
        if worker.contender == REFERENCE:
            references[case.name] = torch.tensor(sample)
        elif (reference := references.get(case.name)) is not None:
            result["error"] = ((torch.tensor(sample) - reference).norm() / reference.norm()).item()
    return Record("model", case.name, worker.contender, **result)


def _write_profile(worker: Worker, case: Case, path: Path, timeout: float) -> None:
    try:
        text = worker.call("profile", case, timeout=timeout)
    except Failure as error:
        text = f"failed: {error}"
    with path.open("a") as file:
        print(f"== {case.name}, {worker.contender}: {text}", file=file)
