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
        self.eager: Counter[str] = Counter()

    def describe(self) -> list[str]:
        lines = [
            f"{self.activity}: {count} {self.eager_unit} ran eagerly: {reason}"
            for reason, count in self.eager.most_common()
        ]
        if self.replayed:
            summary = f"{self.replayed} {self.unit} replayed, {self.captured} captures"
            lines.insert(0, f"{self.activity}: {summary}")
        return lines
