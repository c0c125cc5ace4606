"""What a run leaves behind: one JSON file of records, with its hardware and versions."""

import dataclasses
import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders
from benchmarks.layers.cases import Case

RESULTS = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Record:
    """One contender's outcome in one case: a time, or the reason why there is none."""

    group: str
    case: str
    contender: str
    us: float | None = None  # microseconds a call, a training step or a generated token
    error: float | None = None  # relative L2 error, found by the check that precedes the timing
    peak_gib: float | None = None
    failure: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # sizes, the backends that ran, and so on


@dataclass
class Outcome:
    """Every contender's record of one case."""

    group: str
    label: str
    records: dict[str, Record] = field(default_factory=dict)

    @property
    def case(self) -> Case:
        return Case.parse(self.group, self.label)

    @property
    def peers(self) -> list[str]:
        return [n for n in self.records if not contenders.is_ours(n) and n != contenders.FLOOR]

    def us(self, contender: str) -> float | None:
        return self.records[contender].us if contender in self.records else None

    def peer_us(self, peer: str | None = None) -> float | None:
        """One peer's time, or by default the best in this case."""
        return min(filter(None, map(self.us, [peer] if peer else self.peers)), default=None)

    def speedup(self, ours: str = contenders.SAFEQ, over: str | None = None) -> float | None:
        theirs, mine = self.peer_us(over), self.us(ours)
        return theirs / mine if theirs and mine else None


@dataclass
class Run:
    """The records taken on one machine. Of two for one case and contender, the later counts."""

    machine: dict[str, Any]
    records: list[Record] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.machine["device"] == "cuda"

    @property
    def outcomes(self) -> list[Outcome]:
        found: dict[tuple[str, str], Outcome] = {}
        for record in self.records:
            key = record.group, record.case
            found.setdefault(key, Outcome(*key)).records[record.contender] = record
        return list(found.values())

    def save(self, path: Path) -> None:
        """Write a record a line, and replace the file in one step so that a kill loses nothing."""
        lines = ",\n".join(_line(r) for outcome in self.outcomes for r in outcome.records.values())
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(f'{{"machine":{json.dumps(self.machine)},\n"records":[\n{lines}\n]}}\n')
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        content = json.loads(path.read_text())
        return cls(content["machine"], [Record(**record) for record in content["records"]])


def _line(record: Record) -> str:
    fields = {
        name: float(f"{value:.4g}") if isinstance(value, float) else value
        for name, value in dataclasses.asdict(record).items()
        if value is not None and value != {}
    }
    return json.dumps(fields, separators=(",", ":"))


def by_machine(runs: Iterable[Run]) -> list[Run]:
    """One run for each machine and version of safeq: GPUs first, then the newest, the fullest."""
    merged: dict[tuple[str, str], Run] = {}
    for run in runs:
        joined = merged.setdefault(
            (run.machine["name"], run.machine["versions"]["safeq"]), Run(run.machine)
        )
        joined.machine["versions"] |= run.machine["versions"]
        joined.records += run.records

    def rank(run: Run) -> tuple[bool, list[int], int]:
        version = re.findall(r"\d+", run.machine["versions"]["safeq"])
        return run.on_gpu, list(map(int, version)), len(run.records)

    return sorted(merged.values(), key=rank, reverse=True)


def describe_machine(device: torch.device) -> dict[str, Any]:
    from safeq.cli import info

    cpuinfo = Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.+)", cpuinfo)
    name = host = f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        vectors = torch.backends.cpu.get_cpu_capability()
        imitated = vectors == "AVX2" and "avx512f" in cpuinfo
        name += f", {'imitated ' * imitated}{vectors}"
    versions = info.versions(
        [*info.PACKAGES, "unsloth", "liger_kernel", "trl", contenders.EXPERTS4BIT]
    )
    return {"device": device.type, "name": name, "host": host, "versions": versions}
