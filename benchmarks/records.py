"""What a benchmark run leaves behind: one JSON file of records, with its hardware and versions."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Record:
    """One contender's outcome in one case: a time, or the reason why there is none."""

    group: str
    case: str
    contender: str
    us: float | None = None  # median microseconds a call, a training step or a generated token
    error: float | None = None  # relative L2 error, found by the check that precedes the timing
    peak_gib: float | None = None
    failure: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # sizes, the backends that ran, and so on


@dataclass
class Run:
    """The records taken on one machine."""

    machine: dict[str, Any]
    records: list[Record] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """Write a record a line, and replace the file in one step so that a kill loses nothing."""
        lines = ",\n".join(_line(record) for record in self.records)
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
