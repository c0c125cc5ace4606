"""Training steps and generation on a Llama-3-8B's shape, each contender in its own process.

The processes import and set up side by side, and then take turns for the timings.
"""

import contextlib
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.peers import installed
from benchmarks.records import Record
from benchmarks.whole_model.cases import CASES, CONTENDERS, REFERENCE, Case
from benchmarks.workers import Failure, Worker

TIMEOUT = 180.0  # seconds for a contender's set-up, and for each of its cases
# GiB on the GPU: a model between its turns, and the most that a turn adds.
RESIDENT = {"nf4": 6.8, "int8": 11.5}
WORKING = 24
_PACKAGES = {"unsloth": "unsloth", "liger": "liger_kernel"}
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "2"}

Wanted = Callable[[str, str], bool]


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

        def start(contender: str, quantization: str) -> Worker:
            worker = Worker(
                contender,
                "benchmarks.whole_model.session:Session",
                *(quantization, device, quick),
                environment=_ENVIRONMENT,
                log=folder / f"{quantization}-{contender}.log",
                cwd=Path(scratch),  # Unsloth writes caches to the working directory
            )
            stack.callback(worker.close)
            return worker

        waves = [
            {start(contender, quantization): cases for contender, quantization, cases in jobs}
            for jobs in _waves(device, wanted)
        ]
        references: dict[str, torch.Tensor] = {}
        for wave in waves:
            if time.monotonic() > deadline:
                return
            yield from _prepare(wave, timeout)
            turns = [(case, worker) for case in CASES for worker in wave if case in wave[worker]]
            for case, worker in turns:
                if time.monotonic() <= deadline:
                    yield _measure(worker, case, references, timeout)
            for case, worker in turns:
                if profiled(case.name, worker.contender) and time.monotonic() <= deadline:
                    _write_profile(worker, case, folder / "profiles.txt", timeout)
            for worker in wave:
                worker.close()


def _can_run(contender: str, device: torch.device) -> bool:
    needed = [package for name, package in _PACKAGES.items() if name in contender]
    if device.type != "cuda":
        return not needed and "graphs" not in contender
    return all(map(installed, needed))


def _waves(device: torch.device, wanted: Wanted) -> Iterator[list[tuple[str, str, list[Case]]]]:
    """Contenders with their quantization and cases, as many at a time as the GPU holds."""
    for quantization, resident in RESIDENT.items():
        jobs, size = [], len(CONTENDERS)
        for contender in CONTENDERS:
            cases = [
                case
                for case in CASES
                if case.quantization == quantization
                and contender in case.contenders
                and wanted(case.name, contender)
            ]
            if cases and _can_run(contender, device):
                jobs.append((contender, quantization, cases))
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory / 2**30
            size = max(int((total - WORKING) / resident), 1)
        yield from (jobs[start : start + size] for start in range(0, len(jobs), size))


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
    worker: Worker, case: Case, references: dict[str, torch.Tensor], timeout: float
) -> Record:
    try:
        result = worker.call("measure", case, timeout=timeout)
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
