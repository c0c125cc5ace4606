"""The CUDA tiles chosen for GPUs that the tests may not have."""

import itertools
import json
import random
import re
import statistics
from pathlib import Path

import pytest
import torch

from safeq.backends import cuda, self_test
from safeq.backends.cuda import tuning
from safeq.backends.specs import ComputeDtypes, Grouping, row_bucket
from safeq.backends.specs.weight import WeightSpec
from safeq.weights import Format
from tests import emulator
from tests.kernels.cards import profile

BF16 = torch.bfloat16
H200_RESULTS = Path(__file__).parents[2] / "benchmarks" / "results" / "h200-layers.json"


def matmul_spec(kind, shape, rows, **fields):
    form = Format(kind, *shape, BF16, *(() if kind == "int8" else (64, 256)))
    spec = WeightSpec("matmul", profile("A100"), form, ComputeDtypes.uniform(BF16), rows=rows)
    return spec._replace(**fields)


@pytest.fixture(params=["A100", "RTX 3090", "H100"])
def gpu(request):
    return profile(request.param)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize(
    "shape", [(192, 576), (14336, 4096), (8192, 28672), (128257, 4096)], ids=str
)
def test_real_shapes_are_fused_whatever_the_adapter(gpu, kind, shape):
    for rows in (1, 8, 16, 24, 64, 200, 512):
        bare = tuning.choose(matmul_spec(kind, shape, rows, profile=gpu))
        adapted = tuning.choose(
            matmul_spec(kind, shape, rows, profile=gpu, rank=16, factor_dtype=torch.float32)
        )
        assert isinstance(bare, tuning.Variant), bare
        # The same sums in the same order, or B = 0 would change bits.
        assert (adapted.tile, adapted.splits) == (bare.tile, bare.splits)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (matmul_spec("nf4", (4096, 4096), 1032), "cuBLAS is faster"),
        (matmul_spec("nf4", (4096, 4100), 1), "multiple of 32"),
        (matmul_spec("nf4", (128257, 4096), 8, transposed=True), "multiples of 64"),
        (matmul_spec("nf4", (4096, 4096), 8, transposed=True, bias_dtype=BF16), "only for experts"),
        (
            matmul_spec("nf4", (4096, 4096), 1, dtypes=ComputeDtypes.uniform(torch.float32)),
            "16 bits",
        ),
    ],
)
def test_a_refusal_names_its_cause(gpu, spec, reason):
    assert reason in tuning.choose(spec._replace(profile=gpu))


def launch_emulated(spec, variant, architecture):
    """Checks the result, and returns the shared memory that it took."""
    asked = emulator.largest_shared_bytes(architecture)
    asked.value = 0
    assert self_test.disagreement(spec, cuda.bind(spec, variant)) is None, (spec, variant)
    return asked.value


@pytest.mark.parametrize("kind", ["custom", "int8"])
@pytest.mark.parametrize("tiling", tuning.TILINGS, ids=lambda tiling: str(tiling.tile))
def test_the_tuning_knows_each_tiles_shared_memory(emulate, tiling, kind):
    emulate(80)
    for transposed in {False, tiling.transposes}:
        for groups in [None, *[Grouping(2, sorted=False)] * tiling.groups]:
            spec = matmul_spec(
                kind, (64, 64), 1, out_dtype=BF16, transposed=transposed, groups=groups
            )
            taken = launch_emulated(spec, tuning.Variant(tiling.tile), 80)
            assert taken == tuning.tiled_shared_bytes(tiling, spec.format)


@pytest.mark.parametrize("kind", ["custom", "int8"])
@pytest.mark.parametrize("tile", tuning.GEMV_TILES, ids=str)
def test_the_tuning_knows_each_gemv_tiles_shared_memory(emulate, tile, kind):
    emulate(80)
    for inputs in (96, 4128):
        spec = matmul_spec(kind, (8, inputs), 1, out_dtype=BF16)
        taken = launch_emulated(spec, tuning.Variant(tile), 80)
        assert taken == tuning.gemv_shared_bytes(tile, spec.format)


def test_the_costs_predict_the_recorded_times():
    """Of the tiled kernel on large weights, where a launch's fixed cost counts for little."""
    errors = {"nf4": [], "int8": []}
    for record in json.loads(H200_RESULTS.read_text())["records"]:
        case = re.search(r"(\d+)>(\d+) (nf4|int8) .*x(\d+)$", record["case"])
        if case and (record["group"], record["contender"]) == ("forward", "safeq"):
            k, n, kind, rows = int(case[1]), int(case[2]), case[3], int(case[4])
            if n * k >= 2**24 and 16 < rows <= 512:
                spec = matmul_spec(kind, (n, k), row_bucket(rows), profile=profile("H100"))
                variant = tuning.choose(spec)
                [tiling] = (tiling for tiling in tuning.TILINGS if tiling.tile == variant.tile)
                errors[kind].append(record["us"] / tuning.tiled_time(spec, tiling, variant.splits))
    for ratios in errors.values():
        assert len(ratios) >= 5 and 0.9 < statistics.median(ratios) < 1.15


@pytest.mark.parametrize(
    ("card", "large", "small"),
    [("H100", 512, 512), ("A100", 512, 512), ("RTX 3090", 512, 512), ("RTX 4090", 768, 512)],
)
def test_fusing_goes_further_only_where_sms_have_less_bandwidth(card, large, small):
    for shape, most in (((14336, 4096), large), ((4096, 4096), small)):
        spec = matmul_spec("nf4", shape, most, profile=profile(card))
        assert isinstance(tuning.choose(spec), tuning.Variant)
        assert "cuBLAS is faster" in tuning.choose(spec._replace(rows=most + 8))


@pytest.mark.parametrize(
    ("shape", "experts", "choices"),
    [((1536, 2048), 128, 8), ((2048, 768), 128, 8), ((28672, 4096), 8, 2), ((2880, 5760), 32, 4)],
    ids=["Qwen3 up", "Qwen3 down", "Mixtral", "gpt-oss"],
)
def test_real_experts_are_fused_up_to_512_tokens(gpu, shape, experts, choices):
    for tokens, transposed in itertools.product((1, 2, 16, 128, 512), (False, True)):
        groups = Grouping(experts, sorted=tokens > 2)
        spec = matmul_spec(
            "nf4", shape, tokens * choices, profile=gpu, groups=groups, transposed=transposed
        )
        variant = tuning.choose(spec)
        gemv = groups.rows_each(spec.rows) <= 8 and not transposed
        compiled = [t.tile for t in tuning.TILINGS if t.groups and (t.transposes or not transposed)]
        assert variant.tile in (tuning.GROUPED_GEMV_TILES if gemv else compiled)


@pytest.mark.parametrize("transposed", [False, True])
def test_only_narrow_experts_are_fused_at_every_length(gpu, transposed):
    def choice(shape, rows_each):
        fields = dict(profile=gpu, groups=Grouping(128, sorted=True), transposed=transposed)
        return tuning.choose(matmul_spec("nf4", shape, 128 * rows_each, **fields))

    for qwen3 in (1536, 2048), (2048, 768):
        for rows_each in (256, 264, 2048, 65536):
            assert isinstance(choice(qwen3, rows_each), tuning.Variant)
    for wide in (28672, 4096), (5760, 2880):
        assert isinstance(choice(wide, 256), tuning.Variant)
        assert "cuBLAS is faster" in choice(wide, 4096)


@pytest.mark.parametrize(
    "form",
    [
        Format("mxfp4", 5760, 2880, BF16, 32, 256),
        Format("mxfp4", 2880, 2880, BF16, 32, 256),
        Format("int4", 4096, 7168, BF16, 32),
        Format("int4", 4096, 14336, BF16, 128),
    ],
    ids=str,
)
def test_published_formats_get_the_kernels_of_nf4(gpu, form):
    for rows, transposed, groups in itertools.product(
        (1, 16, 72, 512), (False, True), (None, Grouping(32, sorted=True))
    ):
        nf4 = matmul_spec("nf4", form[1:3], rows, profile=gpu, transposed=transposed, groups=groups)
        variant = tuning.choose(nf4._replace(format=form))
        assert isinstance(variant, tuning.Variant) and variant == tuning.choose(nf4)
    fold = nf4._replace(kernel="fold", format=form, groups=None, rank=16, factor_dtype=BF16)
    assert isinstance(tuning.choose(fold), tuning.Variant)


def shared_spec(gpu, widths, inputs, rows, ranks=(0, 0, 0), activation=None, **fields):
    each = [
        matmul_spec("nf4", (n, inputs), rows, profile=gpu, out_dtype=BF16, **fields)._replace(
            rank=rank, factor_dtype=BF16 if rank else None, given_xa=rank > 0 and bool(fields)
        )
        for n, rank in zip(widths, ranks, strict=False)
    ]
    return WeightSpec.shared(each, activation)


@pytest.mark.parametrize(
    ("widths", "inputs"), [((4096, 1024, 1024), 4096), ((14336,) * 2, 4096), ((576, 192, 192), 576)]
)
def test_real_layers_share_a_launch_whatever_their_adapters(gpu, widths, inputs):
    for rows, fields in itertools.product((1, 8, 16, 64, 512), ({}, {"transposed": True})):
        bare, adapted = (
            tuning.choose(shared_spec(gpu, widths, inputs, rows, ranks, **fields))
            for ranks in ((0, 0, 0), (16, 0, 64))
        )
        assert (adapted.tile, adapted.splits) == (bare.tile, bare.splits)
        assert not fields or bare.splits >= len(widths)


def test_a_token_gets_the_activation_and_the_tile_of_its_gate_alone(gpu):
    for rows in (1, 4, 8):
        gated = shared_spec(gpu, (14336, 14336), 4096, rows, activation="silu")
        assert tuning.choose(gated) == tuning.choose(gated.each()[0])
    assert "no activation" in tuning.choose(gated._replace(rows=16))


def test_each_segment_must_suit_the_kernel(gpu):
    assert "multiples of 64" in tuning.choose(shared_spec(gpu, (96, 32), 64, 8, transposed=True))
    # Their scales come in fours only together, so the tiled kernel takes them.
    assert tuning.choose(shared_spec(gpu, (6, 2), 64, 1)).tile not in tuning.GEMV_TILES


def test_random_matmuls_are_right_and_fit_the_device(gpu, emulate):
    architecture, draw, launched = 90 if gpu.capability >= 90 else 80, random.Random(1), set()
    emulate(architecture)
    for _ in range(60):
        transposed, rank = draw.random() < 0.3, draw.choice([0, 1, 8, 20, 130])
        rows = draw.choice([1, 2, 7, 9, 16, 31, 40, 65, 129])
        spec = matmul_spec(
            draw.choice(["custom", "int8"]),
            (draw.randrange(64, 700, 64 if transposed else 1), draw.randrange(64, 1500, 32)),
            rows,
            profile=gpu,
            rank=rank,
            factor_dtype=draw.choice([BF16, torch.float32]) if rank else None,
            out_dtype=draw.choice([BF16, torch.float32]),
            transposed=transposed,
            given_xa=rank > 0 and (transposed or draw.random() < 0.3),
            groups=Grouping(4, sorted=rows > 2) if draw.random() < 0.25 else None,
        )
        if not isinstance(variant := tuning.choose(spec), str):
            launched.add(variant.tile)
            for size in (spec, spec.miniature()):
                assert launch_emulated(size, variant, architecture) <= gpu.shared_bytes
    assert len(launched) >= 3
