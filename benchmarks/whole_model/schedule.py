"""Which processes run which cases, and which of them share the GPU."""

from collections.abc import Callable, Iterator

import torch

from benchmarks.contenders import UNSLOTH
from benchmarks.peers import installed
from benchmarks.whole_model.cases import CASES, CONTENDERS, Case

# GiB on the GPU: a model between its turns, and the most that a turn adds.
RESIDENT = {"nf4": 6.8, "int8": 11.5}
WORKING = 24
_PACKAGES = {"unsloth": "unsloth", "liger": "liger_kernel"}

Wanted = Callable[[str, str], bool]
Job = tuple[str, list[Case]]  # a process's contender and cases


def waves(device: torch.device, wanted: Wanted) -> Iterator[list[Job]]:
    """As many jobs at a time as the GPU holds. Unsloth is slow to import, so it comes last."""
    jobs = list(_jobs(device, wanted))
    memory = float("inf")
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory / 2**30 - WORKING
    for group in ([j for j in jobs if j[0] != UNSLOTH], [j for j in jobs if j[0] == UNSLOTH]):
        wave: list[Job] = []
        for job in group:
            if wave and sum(RESIDENT[cases[0].quantization] for _, cases in [*wave, job]) > memory:
                yield wave
                wave = []
            wave.append(job)
        if wave:
            yield wave


def _jobs(device: torch.device, wanted: Wanted) -> Iterator[Job]:
    for quantization in RESIDENT:
        for contender in CONTENDERS:
            cases = [
                case
                for case in CASES
                if case.quantization == quantization
                and contender in case.contenders
                and wanted(case.name, contender)
            ]
            if not cases or not _can_run(contender, device):
                continue
            # Unsloth compiles for each kind of batch, which processes can do side by side.
            apart = [c for c in cases[1:] if contender == UNSLOTH and c.activity != "tokens"]
            yield contender, [case for case in cases if case not in apart]
            yield from ((contender, [case]) for case in apart)


def _can_run(contender: str, device: torch.device) -> bool:
    needed = [package for name, package in _PACKAGES.items() if name in contender]
    if device.type != "cuda":
        return not needed and "graphs" not in contender
    return all(map(installed, needed))
