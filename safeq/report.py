"""What `patch`, `check` and the checkpoint commands tell the user."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal

from safeq.errors import QuantStateError

Severity = Literal["error", "warning", "repaired"]

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Finding:
    """One problem: its code in docs/errors.md, its place, what is wrong and what to do."""

    code: str
    where: str
    message: str
    fix: str
    severity: Severity = "error"

    @classmethod
    def from_error(cls, error: QuantStateError) -> "Finding":
        return cls(error.code, error.layer, error.problem, error.remedy)


@dataclass(repr=False)
class Report:
    """Findings, and what runs where. Print it, or take `to_json()`."""

    findings: list[Finding] = field(default_factory=list)
    routes: dict[str, list[str]] = field(default_factory=dict)  # description -> layer names
    live: list[Callable[[], Iterable[str]]] = field(default_factory=list)  # sources of `notes`

    @property
    def ok(self) -> bool:
        """Whether nothing needs fixing. Warnings and finished repairs do not count."""
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def notes(self) -> list[str]:
        """What is true now rather than when the report was made, such as a kernel set aside."""
        return [line for source in self.live for line in source()]

    def add_route(self, route: str, layer: str) -> None:
        """List `layer` under `route`, a description of how it runs and why."""
        self.routes.setdefault(route, []).append(layer)

    def to_json(self) -> str:
        findings = [asdict(finding) for finding in self.findings]
        content = {"ok": self.ok, "findings": findings, "routes": self.routes, "notes": self.notes}
        return json.dumps(content, indent=2)

    def __str__(self) -> str:
        findings = self.findings
        lines = [f"safeq: {_verdict(findings)}"]
        for route, layers in self.routes.items():
            lines += [f"  {_count(len(layers), 'layer')}: {route}", f"    {_roles(layers)}"]
        lines += [f"  {note}" for note in self.notes]

        places: dict[tuple[str, str, str, str], list[str]] = {}
        for f in findings:
            places.setdefault((f.severity, f.code, f.message, f.fix), []).append(f.where or "model")
        for (severity, code, message, fix), where in places.items():
            lines += [f"  {severity} [{code}] {_some(where)}", f"    {message}"]
            if severity != "repaired":
                lines.append(f"    Fix: {fix}")
        return "\n".join(lines)

    __repr__ = __str__  # what a notebook shows


def _verdict(findings: list[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    nouns: dict[Severity, str] = {"error": "error", "warning": "warning", "repaired": "repair"}
    parts = [_count(counts[key], noun) for key, noun in nouns.items() if counts[key]]
    return ", ".join(parts) or "no problems found"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _roles(layers: list[str]) -> str:
    """The distinct last names, such as "q_proj, v_proj"."""
    last = (name.removesuffix(".base_layer").rpartition(".")[2] or "model" for name in layers)
    return _some(list(dict.fromkeys(last)))
