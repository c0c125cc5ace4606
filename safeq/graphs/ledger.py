"""What was replayed, and what ran eagerly and why."""

from collections import Counter


class NotReplayable(Exception):
    """The call must run eagerly. The message is the reason that the report gives."""


class Ledger:
    """Counts for the report."""

    def __init__(self, activity: str, unit: str, eager_unit: str) -> None:
        self.activity, self.unit, self.eager_unit = activity, unit, eager_unit
        self.captured = 0
        self.replayed = 0
        self.recomputed = 0
        self.eager: Counter[str] = Counter()

    def describe(self) -> list[str]:
        lines = [
            f"{_counted(count, self.eager_unit)} ran eagerly: {reason}"
            for reason, count in self.eager.most_common()
        ]
        if self.recomputed:
            calls = _counted(self.recomputed, self.unit)
            lines.insert(0, f"{calls} recomputed, to stay within an eager step's memory")
        if self.replayed:
            replayed = _counted(self.replayed, self.unit)
            lines.insert(0, f"{replayed} replayed, {_counted(self.captured, 'capture')}")
        return [f"{self.activity}: {line}" for line in lines]


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"
