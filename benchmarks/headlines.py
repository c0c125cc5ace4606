"""The tables of the README and of docs/benchmarks.md, each from all published runs."""

import re
from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks import contenders, tables, targets
from benchmarks.contenders import LAYERS_ONLY, SAFEQ
from benchmarks.layers.cases import EXPERT_GROUPS
from benchmarks.records import Run
from benchmarks.trainers.cases import TRL

NOT_RUN = "not run"
# What a contender's name means to a reader who has not met the suite.
CONFIGURATIONS = {
    "safeq": "safeq, plain patch",
    "safeq+no-dedup+no-fuse": "safeq without `dedup` and `fuse`",
    "safeq+no-graphs": "safeq without graphs",
    "safeq+uncheckpointed": "safeq, no checkpointing",
    "safeq+memory": "safeq with `memory=0.9`",
    "safeq+int8-backward": 'safeq with `matmul="int8-backward"`',
    "safeq+int8+memory": 'safeq with `matmul="int8"` and `memory=0.9`',
    # In the results of versions that had neither by default.
    "safeq+liger": "safeq with Liger",
    "safeq+graphs+liger": "safeq with graphs and Liger",
    "peft": "peft + bitsandbytes",
    "peft+liger": "peft + bitsandbytes with Liger",
    "peft-repacked": "peft + bitsandbytes, repacked",
    "unsloth": "Unsloth",
    "unsloth+uncheckpointed": "Unsloth, no checkpointing",
}
README_PEERS = ("peft", "unsloth")
GPU_LAYERS = {
    "4-bit, 1 to 32 rows": ("forward", (1, 32), "4-bit"),
    "4-bit, 33 to 256 rows": ("forward", (33, 256), "4-bit"),
    "int8, 1 to 32 rows": ("forward", (1, 32), "int8"),
    "4-bit, forward + backward, 512 to 8,192 rows": ("training", (512, 8192), "4-bit"),
    "int8, forward + backward": ("training", (512, 8192), "int8"),
    "Held-out shapes, 1 to 256 rows": ("forward", (1, 256), "held-out"),
    "Held-out shapes, forward + backward": ("training", (257, 8192), "held-out"),
}
CPU_LAYERS = {
    "8B, 4-bit, bfloat16, 1 to 4 rows": ("forward", (1, 4), "8B", "4-bit", "bf16"),
    "8B, 4-bit, float32, 1 to 4 rows": ("forward", (1, 4), "8B", "4-bit", "fp32"),
    "8B, 4-bit, 7 to 300 rows": ("forward", (7, 300), "8B", "4-bit"),
    "8B, int8, 1 to 16 rows": ("forward", (1, 16), "8B", "int8"),
    "135M, 1 to 100 rows": ("forward", (1, 100), "135M"),
    "Forward + backward": ("training", (1, 8192)),
}


def where(run: Run) -> str:
    name = run.machine["name"].removeprefix("NVIDIA ")
    return f"{name}, safeq {run.machine['versions']['safeq']}"


def _beside_peers(runs: Sequence[Run]) -> str:
    """The README's table: of the first run that has any, the NF4 cases that both peers ran."""
    for run in runs:
        outcomes = [
            outcome
            for outcome in run.outcomes
            if outcome.group == "model"
            and outcome.label.startswith("nf4 ")
            and all(map(outcome.us, README_PEERS))
        ]
        rows = [
            [
                _job(outcome.label),
                CONFIGURATIONS.get(ours, ours).removeprefix("safeq").lstrip(", "),
                *(tables.cell(outcome, name) for name in (ours, *README_PEERS)),
            ]
            for outcome in sorted(outcomes, key=lambda outcome: outcome.label.split()[:2])
            for ours in filter(contenders.is_ours, tables.columns([outcome]))
        ]
        if rows:
            peers = [CONFIGURATIONS[name] for name in README_PEERS]
            return tables.markdown([f"On {where(run)}", "safeq's setting", "safeq", *peers], rows)
    return ""


def _job(label: str) -> str:
    label = re.sub(r"nf4 step (\d+)x(\d+)", r"Training step, \1 x \2 tokens", label)
    return label.replace("nf4 token batch", "Generated token, batch of")


def _cases(runs: Sequence[Run], group: str, pattern: str = "") -> str:
    pairs = [
        (run, outcome)
        for run in runs
        for outcome in run.outcomes
        if outcome.group == group and re.match(pattern, outcome.label)
    ]
    names = tables.columns([outcome for _, outcome in pairs])
    rows = [
        [outcome.label, where(run), *(tables.cell(outcome, name) or NOT_RUN for name in names)]
        for run, outcome in sorted(
            pairs, key=lambda pair: (runs.index(pair[0]), pair[1].label.split()[:2])
        )
    ]
    return tables.markdown(["Case", "On", *(CONFIGURATIONS.get(n, n) for n in names)], rows)


def _trainers(runs: Sequence[Run], trainer: str = "", leave_out: str = "") -> str:
    """Of the first run that has any."""
    for run in runs:
        outcomes = [o for o in run.outcomes if o.group == "trainers" and o.us(SAFEQ)]
        if outcomes := [o for o in outcomes if o.label.endswith(trainer)]:
            names = [name for name in tables.columns(outcomes) if name != leave_out]
            rows = [
                [
                    o.label.partition(" ")[2],
                    f"{o.records[SAFEQ].facts['distinct']:.0%}",
                    *(tables.cell(o, name) or NOT_RUN for name in names),
                    tables.ratio(o.speedup()) or NOT_RUN,
                ]
                for o in outcomes
            ]
            titles = [CONFIGURATIONS.get(name, name) for name in names]
            header = [f"On {where(run)}", "Distinct tokens", *titles, "Over the best peer"]
            return tables.markdown(header, rows)
    return ""


def _layers(runs: Sequence[Run], kinds: dict[str, tuple]) -> str:
    def summary(run: Run, kind: tuple) -> str:
        values = targets.speedups(targets.select(run, *kind))
        known = [value for value in values if value]
        if len(known) < len(values) or not values:
            return "failed" if values else NOT_RUN
        return f"{tables.ratio(geometric_mean(known))} ({tables.ratio(min(known))})"

    runs = [run for run in runs if any(targets.select(run, *kind) for kind in kinds.values())]
    rows = [[name, *(summary(run, kind) for run in runs)] for name, kind in kinds.items()]
    return tables.markdown(["Layers", *map(where, runs)], rows if runs else [])


def blocks(runs: Sequence[Run]) -> dict[str, str]:
    """By the name that their marker in a page has."""
    gpus, cpus = [run for run in runs if run.on_gpu], [run for run in runs if not run.on_gpu]
    found = {
        "machines": "\n".join(f"- {tables.hardware(run)}" for run in runs),
        "nf4 model": _beside_peers(gpus),
        "dense models": _cases(gpus, "model", "nf4|int8"),
        "gpu layers": _layers(gpus, GPU_LAYERS),
        "cpu layers": _layers(cpus, CPU_LAYERS),
        "cpu steps": _cases(cpus, "model", r"\S+ step"),
        "cpu models": _cases(cpus, "model", r"\S+ token"),
        "trl steps": _trainers(cpus, TRL, leave_out=LAYERS_ONLY),
        "cpu trainers": _trainers(cpus),
        "gpu trainers": _trainers(gpus),
        "experts model": _cases(gpus, "model", "A3B"),
        **{group: _cases(runs, group) for group in [*EXPERT_GROUPS, "loading", "startup"]},
    }
    return {name: table or "Not measured." for name, table in found.items()}
