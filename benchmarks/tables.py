"""A run as Markdown tables, for the terminal and for the docs."""

import math
from collections.abc import Iterable, Sequence

from benchmarks import contenders, targets
from benchmarks.cases import LAYER_GROUPS
from benchmarks.outcomes import Outcome, collect
from benchmarks.records import Run

TITLES = {
    "model": "Whole model, ms a step or a token (peak GiB)",
    "startup": "Start-up",
    "forward": "Forward, µs",
    "training": "Forward + backward, µs",
    "dequantize": "Dequantize, µs",
    "host": "Host time of an eager call, µs",
    "merge": "Merge, µs a layer",
    "held-out": "Held-out shapes, µs",
}


def hardware(run: Run) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in run.machine["versions"].items())
    host = f"Host: {run.machine['host']}. " if run.machine["device"] == "cuda" else ""
    copies = [o for o in collect(run.records) if o.group == "copy"]
    rates = [o.case.bytes_moved / us / 1e3 for o in copies if (us := o.us(contenders.FLOOR))]
    copy = f" A copy moves {rates[0]:.0f} GB/s, read plus written." if rates else ""
    return f"{host}{versions}.{copy}"


def summary(run: Run) -> str:
    rows = []
    for figure in targets.figures(collect(run.records), run.machine["device"] == "cuda"):
        value, known, count = figure.value, len(figure.known), len(figure.values)
        rows.append(
            [
                figure.name,
                "no result" if value is None else figure.form.format(value),
                ("≤ " if figure.at_most else "≥ ") + figure.form.format(figure.goal),
                "yes" if figure.met else "no",
                str(count) if known == count else f"{known} of {count}",
            ]
        )
    return _markdown(["Figure", "Measured", "Target", "Met", "Cases"], rows)


def sections(run: Run) -> dict[str, str]:
    """Every case in its group's table, the worst ratio first, and then what failed."""
    groups: dict[str, list[Outcome]] = {name: [] for name in TITLES}
    for outcome in collect(run.records):
        if outcome.group != "copy":
            groups["held-out" if outcome.held_out else outcome.group].append(outcome)
    found = {}
    for name, outcomes in groups.items():
        if outcomes:
            table = {"model": _models, "startup": _startup}.get(name, layers)
            found[TITLES[name]] = table(outcomes)
    if failures := _failures(run):
        found["Failures"] = failures
    return found


def overview(run: Run, worst: int) -> str:
    """What fits a terminal: the worst layer cases, the short tables, and the targets last."""
    parts, tables = [f"## {run.machine['name']}", hardware(run)], sections(run)
    tuned = [o for o in collect(run.records) if o.group in LAYER_GROUPS and not o.held_out]
    if tuned:
        parts += ["### The worst layer cases, µs", layers(sorted(tuned, key=_rank)[:worst])]
    for title in [TITLES["model"], TITLES["startup"], "Failures"]:
        if title in tables:
            parts += [f"### {title}", tables[title]]
    if figures := summary(run):
        parts += ["### Targets", figures]
    return "\n\n".join(parts)


def _failures(run: Run) -> str:
    cases: dict[tuple[str, str], list[str]] = {}
    for outcome in collect(run.records):
        for name, record in outcome.records.items():
            if record.failure:
                label = f"{outcome.group}: {outcome.label}"
                cases.setdefault((name, record.failure), []).append(label)
    rows = [[name, why, str(len(labels)), labels[0]] for (name, why), labels in cases.items()]
    return _markdown(["Contender", "Reason", "Cases", "The first"], rows)


def layers(outcomes: Sequence[Outcome]) -> str:
    names = _contenders(outcomes)
    mixed = len({outcome.group for outcome in outcomes}) > 1
    rows = []
    for outcome in sorted(outcomes, key=_rank):
        ours = outcome.records.get(contenders.SAFEQ)
        label = f"{outcome.group}: {outcome.label}" if mixed else outcome.label
        times = [_time(outcome, name) for name in names]
        kernels = ours.facts.get("kernels", "") if ours else ""
        rows.append([label, _ratio(outcome.speedup()), *times, kernels])
    return _markdown(["Case", "Over best peer", *names, "safeq's kernels"], rows)


def progress(outcome: Outcome) -> str:
    times = "  ".join(f"{name} {_time(outcome, name)}" for name in outcome.records)
    return f"{outcome.group:10} {outcome.label:52} {_ratio(outcome.speedup()):>6}  {times} (µs)"


def _rank(outcome: Outcome) -> float:
    ours = outcome.records.get(contenders.SAFEQ)
    return 0 if ours and ours.failure else outcome.speedup() or math.inf


def _models(outcomes: Sequence[Outcome]) -> str:
    def cell(outcome: Outcome, name: str) -> str:
        peak = outcome.records[name].peak_gib if name in outcome.records else None
        return _time(outcome, name, 1e3) + (f" ({peak:.1f})" if peak else "")

    names = _contenders(outcomes)
    return _markdown(["Case", *names], [[o.label, *(cell(o, n) for n in names)] for o in outcomes])


def _startup(outcomes: Sequence[Outcome]) -> str:
    ours = contenders.SAFEQ
    rows = [
        [o.label, _time(o, ours, 1e3), str(o.records[ours].facts.get("compiled", ""))]
        for o in outcomes
    ]
    return _markdown(["Case", "ms", "Kernels compiled"], rows)


def _contenders(outcomes: Iterable[Outcome]) -> list[str]:
    names = {name for outcome in outcomes for name in outcome.records}
    return sorted(names, key=lambda n: (not contenders.is_ours(n), n == contenders.FLOOR, n))


def _time(outcome: Outcome, contender: str, unit: float = 1) -> str:
    if contender not in outcome.records:
        return ""
    us = outcome.us(contender)
    return "failed" if us is None else f"{us / unit:.{1 if us / unit < 100 else 0}f}"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)
