"""What is counted, the budgets, and their table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

BUDGETS = Path(__file__).with_name("budgets.json")
PAGE = Path(__file__).parents[2] / "docs" / "costs.md"
_FIGURES = re.compile(r"(?<=<!-- costs -->\n).*(?=<!-- end -->)", re.DOTALL)

MODELS = {"nf4": "Llama-3-8B", "A3B": "Qwen3-30B-A3B"}  # by the benchmarks' names
SHORT, LONG, VERY_LONG, TOKEN = "Step, 2 x 256", "Step, 4 x 2048", "Step, 1 x 32,768", "Token"
CASES = {SHORT: (2, 256), LONG: (4, 2048), VERY_LONG: (1, 32768), TOKEN: (1, 32)}
# Each in the cases that it changes. Graphs are last, since their streams' workspaces stay.
SETTINGS = {
    "peft": ("peft + bitsandbytes", list(CASES)),
    "safeq": ("`patch(model)`", list(CASES)),
    "safeq+memory": ("`memory=0.9`", [SHORT, LONG, VERY_LONG]),
    "safeq+int8-backward": ('`matmul="int8-backward"`', [LONG, VERY_LONG]),
    "safeq+int8": ('`matmul="int8"`', [LONG, VERY_LONG]),
    "safeq+graphs": ("`graphs=True`", [SHORT, TOKEN]),
    "safeq+graphs+uncheckpointed": ("`graphs=True`, no checkpointing", [SHORT]),
}


class Cost(NamedTuple):
    launches: int
    graphs: int
    waits: int
    peak_gib: float
    host_ms: float  # it varies, and so has no budget


Costs = dict[tuple[str, str, str], Cost | None]  # by model, setting and case; None: out of memory


def recorded() -> Costs:
    rows = json.loads(BUDGETS.read_text())
    return {(model, setting, case): cost and Cost(*cost) for model, setting, case, cost in rows}


def record(costs: Costs) -> None:
    rows = ",\n".join(json.dumps([*key, cost]) for key, cost in costs.items())
    BUDGETS.write_text(f"[\n{rows}\n]\n")
    PAGE.write_text(_FIGURES.sub(lambda _: f"\n{render(costs)}\n", PAGE.read_text()))


def over_budget(costs: Costs, budgets: Costs) -> Iterator[str]:
    """Stock's rows are there for comparison."""
    for (model, setting, case), cost in costs.items():
        budget, name = budgets[model, setting, case], f"{MODELS[model]}, {setting}, {case}"
        if setting == "peft" or budget is None:
            continue
        if cost is None:
            yield f"{name}: out of memory"
            continue
        for field, found, allowed in zip(Cost._fields[:-1], cost, budget, strict=False):
            if found > allowed:
                yield f"{name}: {field} is {found:,}, over the budget of {allowed:,}"


def render(costs: Costs) -> str:
    lines = []
    for model in dict.fromkeys(model for model, _, _ in costs):
        lines += [
            f"### {MODELS[model]} (simulated)\n",
            "| Case | Setting | Launches | Graphs | Waits | Peak GiB | Host ms |",
            "|---|---|--:|--:|--:|--:|--:|",
        ]
        for case in CASES:
            for setting, (label, cases) in SETTINGS.items():
                if case in cases:
                    cost = costs[model, setting, case]
                    form = "{:,} | {:,} | {:,} | {:.2f} | {:,.0f}"
                    figures = form.format(*cost) if cost else "- | - | - | over 80 | -"
                    lines.append(f"| {case} | {label} | {figures} |")
        lines.append("")
    return "\n".join(lines)
