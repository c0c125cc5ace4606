"""A run as Markdown tables: its scorecard, and every case."""

import math
from collections.abc import Sequence

from benchmarks import contenders, targets
from benchmarks.layers.cases import EXPERT_GROUPS, LAYER_GROUPS
from benchmarks.records import Outcome, Run

TITLES = {
    "model": "Whole model, ms a step or a token (peak GiB)",
    "trainers": "A trainer's step, ms (GiB that it adds)",
    "startup": "Start-up, ms",
    "loading": "Loading, ms (peak GiB)",
    "forward": "Forward, µs",
    "training": "Forward + backward, µs",
    "dequantize": "Dequantize, µs",
    "host": "Host time of an eager call, µs",
    "merge": "Merge, µs a layer",
    "experts-forward": "Experts, forward, ms (GiB that the call adds)",
    "experts-training": "Experts, forward + backward, ms (GiB that the call adds)",
    "copy": "A copy, µs",
}


def hardware(run: Run) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in run.machine["versions"].items())
    host = f" (host: {run.machine['host']})" if run.on_gpu else ""
    return f"{run.machine['name']}{host}: {versions}."


def scorecard(run: Run) -> str:
    rows = [
        [
            figure.name,
            "failed" if figure.value is None else figure.form.format(figure.value),
            ("≤ " if figure.summary is max else "≥ ") + figure.form.format(figure.goal),
            "yes" if figure.met else "no",
            str(len(figure.values)),
        ]
        for figure in targets.figures(run)
    ]
    return markdown(["Figure", "Measured", "Target", "Met", "Cases"], rows)


def sections(run: Run) -> dict[str, str]:
    """Every case in its group's table, layers with the worst ratio first, and then what failed."""
    found = {}
    for group, title in TITLES.items():
        outcomes = [outcome for outcome in run.outcomes if outcome.group == group]
        if group in LAYER_GROUPS:
            outcomes.sort(key=lambda outcome: outcome.speedup() or math.inf)
        names, rows = columns(outcomes), []
        for outcome in outcomes:
            ours = outcome.records.get(contenders.SAFEQ)
            facts = "; ".join(f"{key} {value}" for key, value in ours.facts.items()) if ours else ""
            cells = [cell(outcome, name) for name in names]
            rows.append([outcome.label, ratio(outcome.speedup()), *cells, facts])
        found[title] = markdown(["Case", "safeq over the best peer", *names, "Of safeq"], rows)
    failed = [[r.contender, f"{r.group}: {r.case}", r.failure] for r in run.records if r.failure]
    found["Failures"] = markdown(["Contender", "Case", "Reason"], failed)
    return {title: table for title, table in found.items() if table}


def progress(outcome: Outcome) -> str:
    cells = "  ".join(f"{name} {cell(outcome, name)}" for name in outcome.records)
    unit = "µs" if _in_microseconds(outcome) else "ms"
    return f"{outcome.group:10} {outcome.label:52} {ratio(outcome.speedup()):>6}  {cells} {unit}"


def columns(outcomes: Sequence[Outcome]) -> list[str]:
    """The contenders in these cases: safeq's first, plain before optioned, the floor last."""
    names = {name for outcome in outcomes for name in outcome.records}
    return sorted(
        names, key=lambda n: (not contenders.is_ours(n), n == contenders.FLOOR, len(n), n)
    )


def cell(outcome: Outcome, contender: str) -> str:
    record = outcome.records.get(contender)
    if record is None or record.us is None:
        return "failed" if record else ""
    time = record.us if _in_microseconds(outcome) else record.us / 1e3
    digits = 2 if outcome.group in [*EXPERT_GROUPS, "loading"] else 1
    memory = "" if record.peak_gib is None else f" ({record.peak_gib:.{digits}f})"
    return f"{time:.{2 if time < 1 else 1 if time < 100 else 0}f}{memory}"


def _in_microseconds(outcome: Outcome) -> bool:
    return outcome.group in [*LAYER_GROUPS, "copy"]


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x"


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)
