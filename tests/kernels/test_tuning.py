"""The CUDA tiles chosen for GPUs that the tests may not have."""

import random

import pytest
import torch

from safeq.backends import cuda, self_test
from safeq.backends.cuda import tuning
from safeq.backends.specs import Math, WeightSpec
from safeq.weights import Format
from tests import emulator
from tests.kernels.cards import profile

BF16 = torch.bfloat16


def product(kind, shape, rows, **fields):
    form = Format(kind, *shape, BF16, *(() if kind == "int8" else (64, 256)))
    spec = WeightSpec("multiply", profile("A100"), form, Math.uniform(BF16), rows=rows)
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
        bare = tuning.choose(product(kind, shape, rows, profile=gpu))
        adapted = tuning.choose(
            product(kind, shape, rows, profile=gpu, rank=16, factor_dtype=torch.float32)
        )
        assert isinstance(bare, tuning.Variant), bare
        # The same sums in the same order, or B = 0 would change bits.
        assert (adapted.tile, adapted.splits) == (bare.tile, bare.splits)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (product("nf4", (4096, 4096), 520), "cuBLAS is faster"),
        (product("nf4", (4096, 4100), 1), "multiple of 32"),
        (product("nf4", (128257, 4096), 8, transposed=True), "multiples of 64"),
        (product("nf4", (4096, 4096), 1, math=Math.uniform(torch.float32)), "16 bits"),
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
    spec = product(kind, (64, 64), 1, out_dtype=BF16)
    taken = launch_emulated(spec, tuning.Variant(tiling.tile), 80)
    assert taken == tuning._shared_bytes(tiling, 8 if kind == "int8" else 4)


def test_random_products_are_right_and_fit_the_device(gpu, emulate):
    architecture, draw, launched = 90 if gpu.capability >= 90 else 80, random.Random(1), set()
    emulate(architecture)
    for _ in range(60):
        transposed, rank = draw.random() < 0.3, draw.choice([0, 1, 8, 20, 130])
        spec = product(
            draw.choice(["custom", "int8"]),
            (draw.randrange(64, 700, 64 if transposed else 1), draw.randrange(64, 1500, 32)),
            draw.choice([1, 2, 7, 9, 16, 31, 40, 65, 129]),
            profile=gpu,
            rank=rank,
            factor_dtype=draw.choice([BF16, torch.float32]) if rank else None,
            out_dtype=draw.choice([BF16, torch.float32]),
            transposed=transposed,
            given_xa=rank > 0 and (transposed or draw.random() < 0.3),
        )
        if not isinstance(variant := tuning.choose(spec), str):
            launched.add(variant.tile)
            for size in (spec, self_test.miniature(spec)):
                assert launch_emulated(size, variant, architecture) <= gpu.shared_bytes
    assert len(launched) >= 3
