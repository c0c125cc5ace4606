"""The project's speed targets, each computed from a run's outcomes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean, geometric_mean
from typing import NamedTuple

from benchmarks.cases import BF16, LAYER_GROUPS, Case
from benchmarks.contenders import FLOOR, PEFT, REPACKED, SAFEQ, TORCH, TRITON, UNSLOTH, is_ours
from benchmarks.outcomes import Outcome

LARGE = 4096 * 14336  # weights; below it a launch's fixed cost shows
GRAPHS, LIGER = "safeq+graphs", "safeq+liger"


class Figure(NamedTuple):
    name: str
    values: Sequence[float | None]  # one a case, None where a side of the comparison has no result
    goal: float
    summary: Callable[[Iterable[float]], float] = geometric_mean
    form: str = "{:.2f}x"
    at_most: bool = False

    @property
    def known(self) -> list[float]:
        return [value for value in self.values if value is not None]

    @property
    def value(self) -> float | None:
        return self.summary(self.known) if self.known else None

    @property
    def met(self) -> bool:
        if self.value is None or len(self.known) < len(self.values):
            return False
        return self.value <= self.goal if self.at_most else self.value >= self.goal


def figures(outcomes: Sequence[Outcome], on_gpu: bool) -> list[Figure]:
    """The targets that these outcomes bear on. On a CPU: never to be slower than stock."""
    layers = [o for o in outcomes if o.group in LAYER_GROUPS]
    over_peft = _speedups(layers, over=PEFT)
    found = [Figure("Every layer case over peft + bitsandbytes: the worst", over_peft, 1, min)]
    if not on_gpu:
        found += _processor(layers)
    else:
        tuned = [o for o in layers if not o.held_out]
        found = [*_layers(tuned), *_bandwidth(tuned, outcomes), *found, *_startup(outcomes)]
        found += [*_models(outcomes), *_held_out([o for o in layers if o.held_out])]
    return [figure for figure in found if figure.values]


def _select(
    outcomes: Iterable[Outcome],
    group: str,
    rows: tuple[float, float] = (0, math.inf),
    bits: int | None = None,
    where: Callable[[Case], object] = lambda case: True,
) -> list[Outcome]:
    return [
        outcome
        for outcome in outcomes
        if outcome.group == group
        and rows[0] <= outcome.case.rows <= rows[1]
        and bits in (None, 8 if outcome.case.format == "int8" else 4)
        and where(outcome.case)
    ]


def _speedups(
    outcomes: Iterable[Outcome], ours: str = SAFEQ, over: str | None = None
) -> list[float | None]:
    """For the cases in which both sides ran, or tried to."""
    entered = [o for o in outcomes if ours in o.records and (over in o.peers if over else o.peers)]
    return [outcome.speedup(ours, over) for outcome in entered]


def _layers(outcomes: Sequence[Outcome]) -> Iterator[Figure]:
    few = _select(outcomes, "forward", (1, 32), 4)
    yield Figure("4-bit, 1 to 32 rows", _speedups(few), 3)
    yield Figure("4-bit, 1 to 32 rows, over peft + bitsandbytes", _speedups(few, over=PEFT), 2)
    llama = [o for o in few if o.case.model == "8B"]
    yield Figure("4-bit, 1 to 32 rows: the worst 8B case", _speedups(llama), 2, min)
    middling = _select(outcomes, "forward", (33, 256), 4)
    yield Figure("4-bit, 33 to 256 rows", _speedups(middling), 1.7)
    few_int8 = _select(outcomes, "forward", (1, 32), 8)
    yield Figure("int8, 1 to 32 rows", _speedups(few_int8), 2)
    yield Figure("Triton alone, 1 to 32 rows", _speedups(few + few_int8, TRITON), 1)

    name = "4-bit forward + backward"
    training = _select(outcomes, "training", (512, 8192), 4)
    yield Figure(f"{name}, 512 to 8192 rows", _speedups(training), 1.1)
    for dropout, word in [(False, "without"), (True, "with")]:
        chosen = [o for o in training if bool(o.case.dropout) == dropout]
        yield Figure(f"{name}: the worst {word} dropout", _speedups(chosen), 1, min)
    short = [o for o in training if o.case.rows == 512 and SAFEQ in o.records]
    yield Figure(f"{name}, 512 rows", _speedups(short), 1.2)
    fused = [float("multiply" in o.records[SAFEQ].facts.get("kernels", "")) for o in short]
    yield Figure(f"{name}, 512 rows: cases on the fused kernel", fused, 1, fmean, "{:.0%}")
    yield Figure(f"{name}, over peft + bitsandbytes", _speedups(training, over=PEFT), 1.25)
    yield Figure("int8 forward + backward", _speedups(_select(outcomes, "training", bits=8)), 1.8)

    host = [o.us(SAFEQ) for o in _select(outcomes, "host") if SAFEQ in o.records]
    yield Figure("Host time of an eager call, one row: the worst", host, 25, max, "{:.1f} µs", True)


def _processor(outcomes: Sequence[Outcome]) -> Iterator[Figure]:
    name = "4-bit forward over bitsandbytes' repacked kernel"
    yield Figure(name, _speedups(outcomes, over=REPACKED), 1)
    # That kernel computes in bfloat16 whatever was asked.
    for alike, word in [(True, "in bfloat16"), (False, "in float16 or float32")]:
        chosen = [o for o in outcomes if (o.case.dtypes.compute == BF16) == alike]
        yield Figure(f"{name}: the worst {word}", _speedups(chosen, over=REPACKED), 1, min)
    name = "torch alone, as on other processors, over peft + bitsandbytes"
    yield Figure(name, _speedups(outcomes, TORCH, PEFT), 1)
    yield Figure(f"{name}: the worst", _speedups(outcomes, TORCH, PEFT), 1, min)


def _bandwidth(outcomes: Sequence[Outcome], everything: Sequence[Outcome]) -> Iterator[Figure]:
    def rate(outcome: Outcome, contender: str) -> float | None:
        us = outcome.us(contender)
        return outcome.case.bytes_moved / us if us else None

    copy = next((rate(o, FLOOR) for o in _select(everything, "copy")), None)
    if copy is None:
        return
    for name, group, rows, bits, smallest, goal in [
        ("4-bit, one row, large shapes", "forward", 1, 4, LARGE, 0.65),
        ("Dequantize", "dequantize", 0, None, 0, 0.9),
        ("Dequantize, large shapes", "dequantize", 0, None, LARGE, 0.9),
    ]:
        chosen = _select(outcomes, group, (rows, rows), bits)
        rates = [rate(o, SAFEQ) for o in chosen if o.case.weights >= smallest]
        shares = [own and own / copy for own in rates]
        yield Figure(f"{name}: share of copy bandwidth", shares, goal, form="{:.0%}")


def _startup(outcomes: Sequence[Outcome]) -> Iterator[Figure]:
    records = {o.label: o.records[SAFEQ] for o in outcomes if o.group == "startup"}
    for name, case, goal in [
        ("`patch` on an 8B model", "patch", 2),
        ("The first step after it, with a cold Triton cache", "first step", 20),
    ]:
        if case in records:
            us = records[case].us
            yield Figure(name, [us and us / 1e6], goal, max, "{:.1f} s", True)
    if "step of a new length" in records:
        compiled = records["step of a new length"].facts["compiled"]
        yield Figure("Kernels compiled for new lengths", [compiled], 0, max, "{:.0f}", True)


def _models(outcomes: Sequence[Outcome]) -> Iterator[Figure]:
    models = {o.label: o for o in outcomes if o.group == "model"}
    for case, ours, peer, goal in [
        ("nf4 step 2x256", GRAPHS, UNSLOTH, 3),
        ("nf4 step random lengths", GRAPHS, UNSLOTH, 2),
        ("nf4 step 2x256", SAFEQ, PEFT, 1.8),
        ("nf4 step 2x256", SAFEQ, UNSLOTH, 1),
        ("nf4 step 4x2048", LIGER, UNSLOTH, 1.25),
        ("int8 step 2x256", SAFEQ, None, 2),
        ("int8 step 4x2048", SAFEQ, None, 2),
        ("nf4 token batch 1", GRAPHS, UNSLOTH, 2),
        ("nf4 token batch 16", GRAPHS, UNSLOTH, 2.5),
        ("int8 token batch 1", GRAPHS, PEFT, 10),
    ]:
        if case not in models:
            continue
        outcome = models[case]
        # Graphs may be joined by Liger, and against the best peer every variant may run.
        allowed = [
            n for n in outcome.records if n == ours or (ours != SAFEQ and n.startswith(ours))
        ]
        allowed = allowed if peer else list(filter(is_ours, outcome.records))
        fastest = min(allowed, key=lambda name: outcome.us(name) or math.inf, default=ours)
        name = f"Whole model, {case}: {fastest} over {peer or 'the best peer'}"
        yield Figure(name, [outcome.speedup(fastest, peer)], goal)
    for ours, goal in [(SAFEQ, 1.0), (GRAPHS, 1.1)]:
        pairs = [
            (o.records.get(ours + extra), o.records.get(PEFT + extra))
            for o in models.values()
            for extra in ("", "+liger")
        ]
        ratios = [
            a.peak_gib / b.peak_gib for a, b in pairs if a and b and a.peak_gib and b.peak_gib
        ]
        name = f"Peak memory of {ours} against peft: the worst"
        yield Figure(name, ratios, goal, max, at_most=True)


def _held_out(outcomes: Sequence[Outcome]) -> Iterator[Figure]:
    for name, chosen in [
        ("1 to 32 rows", _select(outcomes, "forward", (1, 32))),
        ("33 to 256 rows", _select(outcomes, "forward", (33, 256))),
        ("forward + backward", _select(outcomes, "training")),
    ]:
        yield Figure(f"Held-out shapes, {name}", _speedups(chosen), 1)
