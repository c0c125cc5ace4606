"""The layer cases, which cover every size and option but not their product, and who enters."""

import random
from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

from benchmarks.contenders import (
    EXPERTS4BIT,
    FLOOR,
    OPERATORS,
    PARAMETRIZED,
    PEFT,
    REPACKED,
    SAFEQ,
    TRITON,
    UNSLOTH,
)
from benchmarks.layers.cases import EXPERT_GROUPS, FP32, HELD_OUT, Case

Shape = tuple[str, int, int, bool]


def _projections(model: str, hidden: int, kv: int, mlp: int, bias: bool = False) -> list[Shape]:
    sizes = [(hidden, hidden, bias), (hidden, kv, bias), (hidden, mlp, False), (mlp, hidden, False)]
    return [(model, *size) for size in sizes]


SMALL = _projections("135M", 576, 192, 1536)
MEDIUM = _projections("1B", 2048, 512, 8192)
QUERY, KEY, UP, DOWN = LLAMA = _projections("8B", 4096, 1024, 14336)
QWEN = _projections("Qwen2.5-7B", 3584, 512, 18944, bias=True)
HUGE = _projections("70B", 8192, 1024, 28672)
HEAD: Shape = ("head", 4096, 128257, False)
A3B: Shape = ("A3B", 2048, 768, False)  # Qwen3-30B-A3B

TUNED = {"precision": "autocast", "rank": 16}
HEAVY = {"precision": "autocast", "rank": 128, "dropout": 0.05}
DEFAULTS = {"format": "fp4", "precision": "fp32"}
VARIANTS: list[dict[str, Any]] = [
    {"format": "nf4-single"},
    {"format": "fp4"},
    {"precision": "fp16"},
    DEFAULTS | {"rank": 8},
    {"rank": 0},
    {"rank": 8},
    {"rank": 64, "precision": "mixed"},
    {"rank": 128},
    {"functional": True},
    {"precision": "prepared", "rank": 24},
]


def layers(on_gpu: bool, quick: bool) -> list[Case]:
    """The quick cases first, so that a run cut short by its budget still covers every target."""
    core, rest = (_gpu_core, _gpu_rest) if on_gpu else (_cpu_core, _cpu_rest)
    chosen = [*core()] if quick else [*core(), *held_out(on_gpu), *rest()]
    return list(dict.fromkeys(chosen))


def experts(on_gpu: bool) -> list[Case]:
    tokens = [1, 4, 16, 128, 512, 2048, 8192] if on_gpu else [1, 16, 512, 8192]
    return [
        *_each("experts-forward", [A3B], tokens, precision="mixed", rank=16),
        *_each("experts-training", [A3B], tokens, **TUNED),
    ]


def entrants(case: Case) -> list[str]:
    if case.group in EXPERT_GROUPS:
        return [SAFEQ, PEFT, PARAMETRIZED, UNSLOTH, EXPERTS4BIT]
    if case.group in ("copy", "merge"):
        return [FLOOR] if case.group == "copy" else [SAFEQ, PEFT]
    four_bits, training = case.format != "int8", case.group == "training"
    # Unsloth has no kernels for the other cases, and hands them to peft.
    fused = case.dtypes.inputs != FP32 and not (training and (case.bias or not case.rank))
    optional = {
        UNSLOTH: four_bits and fused,
        REPACKED: four_bits and case.group in ("forward", "host"),
        FLOOR: case.group != "dequantize",
    }
    return [SAFEQ, TRITON, OPERATORS, PEFT, *(name for name, enters in optional.items() if enters)]


def waits_for_host(contender: str, case: Case) -> bool:
    """LLM.int8 reads its outlier columns back in every call, which no CUDA graph can hold."""
    return contender == PEFT and case.format == "int8" and case.group in ("forward", "training")


def held_out(on_gpu: bool) -> Iterator[Case]:
    """Seeded shapes that no kernel was tuned on."""
    draw = random.Random(20270102)
    widest, longest, count = (12288, 6000, 6) if on_gpu else (1536, 400, 2)
    for group, rows in [("forward", (1, 32)), ("forward", (33, 256)), ("training", (257, longest))]:
        for _ in range(count):
            yield Case(
                group,
                HELD_OUT,
                in_features=draw.randrange(512, widest, 64),
                out_features=draw.randrange(512, widest, 32),
                format=draw.choice(["nf4", "nf4", "nf4-single", "fp4", "int8"]),
                precision="autocast" if group == "training" else draw.choice(["bf16", "fp16"]),
                rank=draw.choice([8, 12, 16, 32, 48, 64, 128]),
                dropout=draw.choice([0.0, 0.1]) if group == "training" else 0.0,
                rows=draw.randint(*rows),
            )


def _each(
    group: str, shapes: Iterable[Shape], rows: Iterable[int] = (0,), **options: Any
) -> Iterator[Case]:
    for shape in shapes:
        for count in rows:
            yield Case(group, *shape, rows=count, **options)


def _gpu_core() -> Iterator[Case]:
    yield Case("copy", "ceiling", 32768, 16384)
    yield from _each("host", [QUERY], [1])
    yield from _each("host", [QUERY], [1], rank=16)
    yield from _each("host", [QUERY], [1], rank=16, precision="mixed")
    yield from _each("host", [QUERY], [1], format="int8", rank=16)
    yield from _each("forward", [QUERY, UP, DOWN], [1, 8, 32, 64, 256], rank=16)
    yield from _each("forward", [KEY, QWEN[0], HUGE[2]], [1, 16, 128], rank=16)
    yield from _each("forward", [QUERY, UP], [1, 8, 32], format="int8", rank=16)
    yield from _each("training", [QUERY, UP, DOWN], [512, 2048, 8192], **TUNED)
    yield from _each("training", [UP], [512, 2048, 8192], **HEAVY)
    yield from _each("training", [UP], [512, 2048, 8192], format="int8", **HEAVY)
    yield from _each("dequantize", [QUERY, UP])
    yield from _each("dequantize", [UP], format="int8")


def _gpu_rest() -> Iterator[Case]:
    others = SMALL + MEDIUM + QWEN + HUGE
    yield from _each("forward", LLAMA, [2, 16, 33, 128, 1023], rank=16)
    yield from _each("forward", [KEY], [32, 256], rank=16)
    for shape, few, more in zip(others, cycle([3, 7, 13, 24, 32]), cycle([48, 101, 200])):
        yield from _each("forward", [shape], [1, few, more], rank=16)
    for shape, variant in zip(cycle([QUERY, UP, DOWN]), VARIANTS):
        yield from _each("forward", [shape], [1, 16, 96], **{"rank": 16} | variant)
    yield from _each("forward", [HEAD], [1, 16])
    yield from _each("forward", [HEAD], [1, 512], format="int8", precision="fp16")
    yield from _each("forward", [KEY, DOWN, MEDIUM[2], QWEN[0]], [1, 17], format="int8", rank=16)
    yield from _each("forward", [UP], [1, 128], format="int8", precision="fp16", rank=128)

    yield from _each("training", [KEY], [512, 2048, 8192], **TUNED)
    yield from _each("training", [UP], [128, 1024, 16384], **TUNED)
    yield from _each("training", [QUERY, KEY, DOWN], [512, 2048, 8192], **HEAVY)
    yield from _each("training", [QUERY, DOWN], [512, 4096], format="int8", **HEAVY)
    for shape, rows in zip(others, cycle([512, 4096, 777])):
        yield from _each("training", [shape], [rows], **TUNED)
    for variant, rows in zip(VARIANTS, cycle([2048, 512, 1531])):
        yield from _each("training", [QUERY], [rows], **TUNED | variant)
    yield from _each("training", [HEAD], [512], format="int8", precision="fp16")

    yield from _each("dequantize", [SMALL[2], MEDIUM[2], DOWN, QWEN[2], HUGE[2], HEAD])
    for options in [{"format": "nf4-single", "precision": "fp16"}, {"format": "fp4"}, DEFAULTS]:
        yield from _each("dequantize", [UP], [0], **options)
    for form in ["nf4", "int8"]:
        yield from _each("merge", [UP], format=form, precision="mixed", rank=16)


def _cpu_core() -> Iterator[Case]:
    yield Case("copy", "ceiling", 8192, 8192)
    for options in [{}, DEFAULTS, {"format": "int8"}]:
        yield from _each("forward", [SMALL[2]], [1, 16], rank=16, **options)
        yield from _each("training", [SMALL[2]], [128], rank=16, **options)
        yield from _each("dequantize", [SMALL[2]], [0], **options)


def _cpu_rest() -> Iterator[Case]:
    yield from _each("forward", [QUERY], [1, 2, 4, 16], rank=16)
    yield from _each("forward", [UP, DOWN], [1, 4, 7, 16, 40, 300], rank=16)
    yield from _each("forward", [QUERY, UP, DOWN], [1, 4, 16], rank=16, precision="fp32")
    for precision in ["bf16", "fp32"]:
        yield from _each(
            "forward", [QUERY], [1, 4, 16], rank=16, format="int8", precision=precision
        )
    yield from _each("forward", [*SMALL, MEDIUM[0]], [1, 7, 100], rank=16)
    yield from _each("training", [*SMALL, MEDIUM[0]], [257], **HEAVY)
    for variant in VARIANTS:
        yield from _each("forward", [SMALL[0]], [1, 33], **{"rank": 16} | variant)
        yield from _each("training", [SMALL[0]], [128], **{"rank": 16} | variant)
    yield from _each("forward", [QUERY], [1, 16], rank=16, **DEFAULTS)
    yield from _each("training", [QUERY], [512], rank=16, precision="fp32")
    yield from _each("training", [QUERY], [512], **TUNED)
    yield from _each("dequantize", [MEDIUM[2]])
    yield from _each("merge", [SMALL[2]], precision="mixed", rank=16)
