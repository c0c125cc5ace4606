"""Records grouped by case, with the comparisons that the tables and targets are made of."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks import contenders
from benchmarks.cases import HELD_OUT, Case
from benchmarks.records import Record, Run


@dataclass(frozen=True)
class Outcome:
    group: str
    label: str
    records: dict[str, Record]

    @property
    def case(self) -> Case:
        return Case.parse(self.group, self.label)

    @property
    def held_out(self) -> bool:
        return self.label.startswith(HELD_OUT)

    def us(self, contender: str) -> float | None:
        return self.records[contender].us if contender in self.records else None

    def best(self, names: Iterable[str]) -> float | None:
        return min(filter(None, map(self.us, names)), default=None)

    @property
    def peers(self) -> list[str]:
        return [n for n in self.records if not contenders.is_ours(n) and n != contenders.FLOOR]

    def speedup(self, ours: str = contenders.SAFEQ, over: str | None = None) -> float | None:
        """Over one peer, or by default over the best in this case."""
        theirs, mine = self.best([over] if over else self.peers), self.us(ours)
        return theirs / mine if theirs and mine else None


def collect(records: Iterable[Record]) -> list[Outcome]:
    cases: dict[tuple[str, str], dict[str, Record]] = {}
    for record in records:
        cases.setdefault((record.group, record.case), {})[record.contender] = record
    return [Outcome(*key, entries) for key, entries in cases.items()]


def by_machine(runs: Iterable[Run]) -> list[Run]:
    """One run for each kind of hardware, the fullest GPU's first. Later records replace earlier."""
    merged: dict[str, Run] = {}
    for run in runs:
        merged.setdefault(run.machine["name"], Run(run.machine)).records.extend(run.records)
    return sorted(
        merged.values(), key=lambda run: (run.machine["device"] == "cpu", -len(run.records))
    )
