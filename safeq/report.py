"""What `patch`, `check` and the checkpoint commands tell the user."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from safeq.errors import QuantStateError

Severity = Literal["error", "warning", "repaired"]

_NAMES_SHOWN = 8
_NOUNS: dict[Severity, str] = {"error": "error", "warning": "warning", "repaired": "repair"}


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
        """What is true now rather than when the report was made, such as a disabled kernel."""
        return [line for source in self.live for line in source()]

    @property
    def tip(self) -> str:
        """A sentence on the one option that would help, if there is one."""
        return ""

    def add_route(self, route: str, layer: str) -> None:
        """List `layer` under `route`, a description of how it runs and why."""
        self.routes.setdefault(route, []).append(layer)

    def to_json(self) -> str:
        findings = [asdict(finding) for finding in self.findings]
        content = {"ok": self.ok, "findings": findings, "routes": self.routes, "notes": self.notes}
        return json.dumps(content, indent=2)

    def __str__(self) -> str:
        """What is wrong, then what runs, then the option that would help."""
        findings, routes = self.findings, self.routes
        paragraphs = [f"safeq: {_summary(findings)}", *_describe_findings(findings)]
        paragraphs += [_describe_route(route, layers) for route, layers in routes.items()]
        return "\n\n".join(filter(None, [*paragraphs, "\n".join(self.notes), self.tip]))

    __repr__ = __str__  # what a notebook shows


def _summary(findings: list[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    parts = [counted(counts[key], noun) for key, noun in _NOUNS.items() if counts[key]]
    return ", ".join(parts) or "no problems found"


def _describe_findings(findings: list[Finding]) -> Iterator[str]:
    """The gravest first, and one paragraph for those that differ only in their place."""
    places: dict[Finding, list[str]] = {}
    for finding in sorted(findings, key=lambda finding: [*_NOUNS].index(finding.severity)):
        places.setdefault(replace(finding, where=""), []).append(finding.where or "the model")
    for finding, where in places.items():
        head = f"{finding.severity.capitalize()} [{finding.code}] in {_some(where)}"
        fix = "" if finding.severity == "repaired" else f"\n  Fix: {finding.fix}"
        yield f"{head}\n  {finding.message}{fix}"


def _describe_route(route: str, layers: list[str]) -> str:
    """A labelled part of the description, such as "Kernels: ...", gets a line of its own."""
    first, *labelled = re.split(r"\. (?=[A-Z]\w+: )", route)
    lines = [f"{counted(len(layers), 'layer')}: {first}", f"Names: {_roles(layers)}", *labelled]
    return "\n  ".join(lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _roles(layers: list[str]) -> str:
    """The distinct last names, such as "q_proj, v_proj"."""
    last = (name.removesuffix(".base_layer").rpartition(".")[2] or "model" for name in layers)
    return _some(list(dict.fromkeys(last)))
