"""What is counted, the budgets, and their table."""

import json
import re
from collections.abc import Iterator
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import cases
from benchmarks.models.cases import Model

BUDGETS = Path(__file__).with_name("budgets.json")
PAGE = Path(__file__).parents[2] / "docs" / "costs.md"
_FIGURES = re.compile(r"(?<=<!-- costs -->\n).*(?=<!-- end -->)", re.DOTALL)

LOADED, TOKEN = "Loaded", "Token"
SHORT, PADDED, SINGLE = "Step, 2 x 256", "Step, 8 x 384, padded", "Step, 1 x 2048"
LONG, VERY_LONG = "Step, 4 x 2048", "Step, 1 x 32,768"
CASES = {  # the rows' lengths
    LOADED: [],
    SHORT: [256] * 2,
    PADDED: [384, 300, 240, 200, 160, 120, 80, 52],
    SINGLE: [2048],
    LONG: [2048] * 4,
    VERY_LONG: [32768],
    TOKEN: [32],
}

STOCK, PLAIN, EAGER = "peft", "safeq", "safeq+no-graphs"  # as the benchmarks name them
OFF, OFFLOADED = "safeq+no-dedup+no-fuse+no-graphs", "safeq+offloaded"
MEMORY, INT8, UNCHECKPOINTED = "safeq+memory", "safeq+int8", "safeq+uncheckpointed"
SMALL_CARD, SMALL_CARD_GIB = "safeq+small-card", 16
SETTINGS = {
    STOCK: "peft + bitsandbytes",
    OFF: "No `dedup`, `fuse` or `graphs`",
    EAGER: "`graphs=False`",
    PLAIN: "`patch(model)`",
    SMALL_CARD: f"With {SMALL_CARD_GIB} GiB to use",
    OFFLOADED: "Offloaded checkpoints",
    UNCHECKPOINTED: "No checkpointing",
    MEMORY: "`memory=0.9`",
    INT8: '`matmul="int8"`',
}


class Counted(NamedTuple):
    title: str
    model: Model
    rows: dict[str, list[str]]  # each setting's cases


def _gpt_oss(blocks: int, experts: int) -> Model:
    sizes = dict(model_type="gpt_oss", num_hidden_layers=blocks, num_local_experts=experts)
    return Model(sizes, "mxfp4")


# In this order. Graphs are last, since their streams' workspaces stay.
MODELS = {
    "nf4": Counted(
        "Llama-3-8B",
        cases.MODELS["nf4"],
        {
            STOCK: [SHORT, LONG, VERY_LONG, TOKEN],
            OFF: [SHORT, PADDED, LONG, TOKEN],
            EAGER: [SHORT, TOKEN],
            OFFLOADED: [LONG, VERY_LONG],
            MEMORY: [LONG],
            INT8: [LONG],
            PLAIN: [LONG, VERY_LONG, SHORT, PADDED, TOKEN],
            UNCHECKPOINTED: [SHORT],
        },
    ),
    "A3B": Counted(
        "Qwen3-30B-A3B",
        cases.MODELS["A3B"],
        {STOCK: [SHORT, LONG, TOKEN], PLAIN: [LONG, SHORT, TOKEN]},
    ),
    "qwen3.5": Counted(
        "Qwen3.5-9B",
        Model(dict(model_type="qwen3_5_text", num_hidden_layers=32)),
        {EAGER: [TOKEN], PLAIN: [TOKEN]},
    ),
    "oss-20b": Counted(
        "gpt-oss-20b", _gpt_oss(24, 32), {PLAIN: [LOADED, SINGLE], SMALL_CARD: [SINGLE]}
    ),
    "oss-120b": Counted("gpt-oss-120b", _gpt_oss(36, 128), {PLAIN: [LOADED, SINGLE]}),
}


class Cost(NamedTuple):
    launches: int
    graphs: int
    in_graphs: int
    waits: int
    peak_gib: float
    host_ms: float  # these two vary, and so have no budget
    own_share: float  # of the host's time, in safeq's own Python


_BUDGETED = Cost._fields[:-2]
Costs = dict[tuple[str, str, str], Cost | None]  # by model, setting and case; None: out of memory


def recorded() -> Costs:
    rows = json.loads(BUDGETS.read_text())
    return {(model, setting, case): cost and Cost(*cost) for model, setting, case, cost in rows}


def record(costs: Costs) -> None:
    """The rows that are no longer counted are dropped."""
    costs = {key: costs[key] for key in _keys() if key in costs}
    rows = ",\n".join(json.dumps([*key, cost]) for key, cost in costs.items())
    BUDGETS.write_text(f"[\n{rows}\n]\n")
    PAGE.write_text(_FIGURES.sub(lambda _: f"\n{render(costs)}\n", PAGE.read_text()))


def over_budget(costs: Costs, budgets: Costs) -> Iterator[str]:
    """Stock's rows are there for comparison."""
    for key, cost in costs.items():
        model, setting, case = key
        name = f"{MODELS[model].title}, {setting}, {case}"
        if setting == STOCK:
            continue
        if cost is None or (budget := budgets.get(key)) is None:
            yield f"{name}: {'no budget is recorded' if cost else 'out of memory'}"
            continue
        for field, found, allowed in zip(_BUDGETED, cost, budget, strict=False):
            if found > allowed:
                yield f"{name}: {field} is {found:,}, over the budget of {allowed:,}"


def render(costs: Costs) -> str:
    lines = []
    for model, keys in groupby((key for key in _keys() if key in costs), lambda key: key[0]):
        lines += [
            f"### {MODELS[model].title} (simulated)\n",
            "| Case | Setting | Launches | Graphs | In graphs | Per block | Waits | Peak GiB "
            "| Host ms | safeq's share |",
            "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|",
        ]
        for key in keys:
            figures = " | ".join(_cells(costs[key], *key))
            lines.append(f"| {key[2]} | {SETTINGS[key[1]]} | {figures} |")
        lines.append("")
    return "\n".join(lines)


def _cells(cost: Cost | None, model: str, setting: str, case: str) -> list[str]:
    if cost is None or case == LOADED:
        return [*"-----", f"{cost.peak_gib:.2f}" if cost else "too much", *"--"]
    blocks = MODELS[model].model.sizes["num_hidden_layers"]
    counts = *cost[:3], (cost.in_graphs or cost.launches) // blocks, cost.waits
    share = "-" if setting == STOCK else f"{cost.own_share:.0%}"
    return [*(f"{n:,}" for n in counts), f"{cost.peak_gib:.2f}", f"{cost.host_ms:,.0f}", share]


def _keys() -> Iterator[tuple[str, str, str]]:
    for (name, counted), case, setting in product(MODELS.items(), CASES, SETTINGS):
        if case in counted.rows.get(setting, ()):
            yield name, setting, case
