"""The project's targets, each computed from a run's outcomes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.contenders import (
    FLOOR,
    LAYERS_ONLY,
    OPERATORS,
    PARAMETRIZED,
    PEFT,
    REPACKED,
    SAFEQ,
    TRITON,
    UNSLOTH,
)
from benchmarks.layers.cases import BF16, EXPERT_GROUPS, HELD_OUT, LAYER_GROUPS
from benchmarks.models.cases import (
    INT8_BACKWARD,
    INT8_MEMORY,
    MEMORY,
    UNCHECKPOINTED,
    UNSLOTH_UNCHECKPOINTED,
)
from benchmarks.records import Outcome, Run
from benchmarks.trainers.cases import DPO, FULL, GRPO, SFT, trainer_cases

LARGE = 4096 * 14336  # weights; below it a launch's fixed cost shows
Summary = Callable[[Iterable[float]], float]


class Figure(NamedTuple):
    name: str
    values: Sequence[float | None]  # one a case, None where safeq failed
    goal: float
    summary: Summary = geometric_mean  # `max` marks a figure that must stay below its goal
    form: str = "{:.2f}x"

    @property
    def value(self) -> float | None:
        known = [value for value in self.values if value is not None]
        return self.summary(known) if known else None

    @property
    def met(self) -> bool:
        if self.value is None or None in self.values:
            return False
        return self.value <= self.goal if self.summary is max else self.value >= self.goal


def figures(run: Run) -> list[Figure]:
    """The targets that this run bears on."""
    layers = [o for o in run.outcomes if o.group in LAYER_GROUPS]
    found = [Figure("Every layer case over peft: the worst", speedups(layers, over=PEFT), 1, min)]
    if run.on_gpu:
        found += [*_gpu_layers(run), *_gpu_models(run), *_startup(run)]
        forced = speedups(layers, OPERATORS, PEFT)
        found += [Figure("The bitsandbytes backend over peft: the worst", forced, 0.95, min)]
    else:
        found += _avx2(run) if run.machine["name"].endswith("AVX2") else _avx512(layers)
        steps = [o.label for o in run.outcomes if o.group == "model" and MEMORY in o.records]
        found += [_model(run, label, MEMORY, SAFEQ, 1.3) for label in steps]
    return [figure for figure in [*found, *_trainers(run), *_experts(run)] if figure.values]


def select(
    run: Run, group: str, rows: tuple[float, float] = (0, math.inf), *words: str
) -> list[Outcome]:
    """The cases with all of `words` in their label. Held-out shapes come only when named."""
    chosen = []
    for outcome in run.outcomes:
        if outcome.group == group and rows[0] <= outcome.case.rows <= rows[1]:
            has = {*outcome.label.split(), "int8" if outcome.case.format == "int8" else "4-bit"}
            if has >= set(words) and (HELD_OUT in has) == (HELD_OUT in words):
                chosen.append(outcome)
    return chosen


def speedups(
    outcomes: Iterable[Outcome], ours: str = SAFEQ, over: str | None = None
) -> list[float | None]:
    """For the cases that safeq entered and in which the other side has a time."""
    return [o.speedup(ours, over) for o in outcomes if ours in o.records and o.peer_us(over)]


def _gpu_layers(run: Run) -> Iterator[Figure]:
    few, more, long = (1, 32), (33, 256), (512, 8192)
    for group, rows, words, ours, over, summary, goal in [
        ("forward", few, "4-bit", SAFEQ, None, geometric_mean, 3),
        ("forward", few, "4-bit", SAFEQ, PEFT, geometric_mean, 2),
        ("forward", few, "8B 4-bit", SAFEQ, None, min, 2),
        ("forward", more, "4-bit", SAFEQ, None, geometric_mean, 1.7),
        ("forward", few, "int8", SAFEQ, None, geometric_mean, 2),
        ("forward", few, "", TRITON, None, geometric_mean, 1),
        ("training", long, "4-bit", SAFEQ, None, geometric_mean, 1.1),
        ("training", long, "4-bit", SAFEQ, None, min, 1),
        ("training", (512, 512), "4-bit", SAFEQ, None, geometric_mean, 1.2),
        ("training", long, "4-bit", SAFEQ, PEFT, geometric_mean, 1.25),
        ("training", long, "int8", SAFEQ, None, geometric_mean, 1.8),
        ("forward", few, HELD_OUT, SAFEQ, None, geometric_mean, 1),
        ("forward", more, HELD_OUT, SAFEQ, None, geometric_mean, 1),
        ("training", (257, 8192), HELD_OUT, SAFEQ, None, geometric_mean, 1),
    ]:
        yield _speed(run, group, rows, words, goal, summary, over, ours)  # type: ignore[arg-type]
    host = [o.us(SAFEQ) for o in select(run, "host") if SAFEQ in o.records]
    yield Figure("Host time of an eager call: the worst", host, 25, max, "{:.1f} µs")
    copies = [o.case.bytes_moved / us for o in select(run, "copy") if (us := o.us(FLOOR))]
    for name, chosen, goal in [
        ("4-bit, one row", select(run, "forward", (1, 1), "4-bit"), 0.65),
        ("Dequantize", select(run, "dequantize"), 0.9),
    ]:
        large = [o for o in chosen if o.case.weights >= LARGE and SAFEQ in o.records and copies]
        shares = [(us := o.us(SAFEQ)) and o.case.bytes_moved / us / copies[0] for o in large]
        yield Figure(f"{name}, large shapes: share of copy bandwidth", shares, goal, form="{:.0%}")


def _speed(
    run: Run,
    group: str,
    rows: tuple[int, int],
    words: str,
    goal: float,
    summary: Summary = min,
    over: str | None = None,
    ours: str = SAFEQ,
) -> Figure:
    span = f"{rows[0]} to {rows[1]}" if rows[0] < rows[1] else rows[0]
    name = f"{words} {group}, rows {span}: {ours} over {over or 'the best peer'}".strip()
    values = speedups(select(run, group, rows, *words.split()), ours, over)
    return Figure(name + ", the worst" * (summary is min), values, goal, summary)


def _model(run: Run, label: str, ours: str, over: str | None, goal: float) -> Figure:
    values = speedups([o for o in run.outcomes if o.label == label], ours, over)
    return Figure(f"{label}: {ours} over {over or 'the best peer'}", values, goal)


def _gpu_models(run: Run) -> Iterator[Figure]:
    for label, ours, over, goal in [
        ("nf4 step 2x256", SAFEQ, UNSLOTH, 5),
        ("nf4 step 2x256", SAFEQ, PEFT, 1.8),
        ("nf4 step 2x256", UNCHECKPOINTED, UNSLOTH_UNCHECKPOINTED, 2),
        ("nf4 step random lengths", SAFEQ, UNSLOTH, 2),
        ("nf4 step 4x2048", SAFEQ, UNSLOTH, 1.15),
        ("nf4 step 4x2048", INT8_BACKWARD, UNSLOTH, 1.25),
        ("nf4 step 4x2048", MEMORY, UNSLOTH, 1.5),
        ("nf4 step 4x2048", INT8_MEMORY, UNSLOTH, 2),
        ("nf4 token batch 1", SAFEQ, UNSLOTH, 4),
        ("nf4 token batch 16", SAFEQ, UNSLOTH, 6),
        ("int8 step 2x256", SAFEQ, None, 2),
        ("int8 step 4x2048", SAFEQ, None, 2),
        ("int8 token batch 1", SAFEQ, PEFT, 10),
        ("A3B token batch 1", SAFEQ, None, 2),
        ("A3B token batch 16", SAFEQ, None, 2),
        ("A3B step 2x256", SAFEQ, None, 2),
        ("A3B step 4x2048", SAFEQ, None, 1),
    ]:
        yield _model(run, label, ours, over, goal)
    # "The same memory" as without the option, but for the int8 copy of one layer's operands.
    yield _peaks(run, f"{INT8_BACKWARD} against {SAFEQ}", 1.05, (INT8_BACKWARD, SAFEQ))
    yield _peaks(run, f"{SAFEQ} against {PEFT}", 1.1, (SAFEQ, PEFT))


def _trainers(run: Run) -> Iterator[Figure]:
    over, goals = LAYERS_ONLY, {SFT: 1.6, DPO: 2.0, GRPO: 3.0, FULL: 1.0}
    if run.on_gpu:
        over, goals = UNSLOTH, {DPO: 2.0}
    for case in trainer_cases(run.on_gpu):
        if case.job in goals:
            yield _model(run, case.label, SAFEQ, over, goals[case.job])
    gains = [(o, o.speedup(over=LAYERS_ONLY)) for o in run.outcomes if o.group == "trainers"]
    excess = [1 / gain / o.records[SAFEQ].facts["distinct"] for o, gain in gains if gain]
    yield Figure("A step against what its distinct tokens predict: the worst", excess, 1.15, max)


def _peaks(run: Run, name: str, goal: float, pair: tuple[str, str]) -> Figure:
    found = [map(o.records.get, pair) for o in run.outcomes if o.group == "model"]
    ratios = [a.peak_gib / b.peak_gib for a, b in found if a and b and a.peak_gib and b.peak_gib]
    return Figure(f"Peak memory of {name}: the worst", ratios, goal, max)


def _startup(run: Run) -> Iterator[Figure]:
    records = [record for record in run.records if record.group == "startup"]
    for label, goal in [("patch", 2), ("first step", 20)]:
        seconds = [record.us and record.us / 1e6 for record in records if record.case == label]
        yield Figure(f"Start-up: {label}", seconds, goal, max, "{:.1f} s")
    compiled = [r.facts["compiled"] for r in records if r.case == "step of a new length"]
    yield Figure("Start-up: kernels compiled for new lengths", compiled, 0, max, "{:.0f}")


def _avx2(run: Run) -> Iterator[Figure]:
    for precision in ["bf16", "fp32"]:
        for bits in ["4-bit", "int8"]:
            yield _speed(run, "forward", (1, 4), f"8B {bits} {precision}", 3, over=PEFT)
            yield _speed(run, "forward", (16, 16), f"8B {bits} {precision}", 2, over=PEFT)
        yield _model(run, f"SmolLM2-{precision} token batch 1", SAFEQ, PEFT, 2)


def _avx512(layers: Sequence[Outcome]) -> Iterator[Figure]:
    name = f"4-bit forward over {REPACKED}"
    yield Figure(name, speedups(layers, over=REPACKED), 1)
    # That kernel computes in bfloat16 whatever was asked.
    for alike, word in [(True, "in bfloat16"), (False, "in float16 or float32")]:
        chosen = [o for o in layers if (o.case.dtypes.compute == BF16) == alike]
        yield Figure(f"{name}: the worst {word}", speedups(chosen, over=REPACKED), 1, min)


def _experts(run: Run) -> Iterator[Figure]:
    for group in EXPERT_GROUPS:
        if run.on_gpu:
            yield _speed(run, group, (1, 512), "", 2)
            yield _speed(run, group, (513, 8192), "", 1)
        else:
            yield _speed(run, group, (1, 1), "", 5, over=PARAMETRIZED)
            yield _speed(run, group, (1, 8192), "", 1, over=PARAMETRIZED)
    loads = [r for r in run.records if (r.group, r.contender) == ("loading", SAFEQ)]
    shares = [
        r.peak_gib and r.peak_gib / (r.facts["loaded_gib"] + r.facts["block_gib"]) for r in loads
    ]
    yield Figure("`safeq.load`'s peak against its result plus one dense block", shares, 1, max)
