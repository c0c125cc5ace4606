"""The CUDA tiles chosen for GPUs that the tests may not have."""

import pytest
import torch

from safeq.backends.cuda import tuning
from safeq.backends.hardware import Hardware
from safeq.backends.specs import Math, WeightSpec
from safeq.weights import Format

GPUS = {
    "A100": Hardware(80, 108, 163 << 10, 40 << 20),
    "RTX 3090": Hardware(86, 82, 99 << 10, 6 << 20),
    "H100": Hardware(90, 132, 227 << 10, 50 << 20),
}
BF16 = torch.bfloat16


def product(kind, shape, rows, **fields):
    form = Format(kind, *shape, BF16, *(() if kind == "int8" else (64, 256)))
    spec = WeightSpec("multiply", torch.device("cuda", 0), form, Math(BF16, BF16), rows=rows)
    return spec._replace(**fields)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    monkeypatch.setattr(tuning, "hardware", lambda device: GPUS[request.param])


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize(
    "shape", [(192, 576), (14336, 4096), (8192, 28672), (128257, 4096)], ids=str
)
def test_real_shapes_are_fused_whatever_the_adapter(gpu, kind, shape):
    for rows in (1, 8, 16, 24, 64, 200, 512):
        bare = tuning.choose(product(kind, shape, rows))
        adapted = tuning.choose(product(kind, shape, rows, rank=16, factor_dtype=torch.float32))
        assert isinstance(bare, tuning.Variant), bare
        # The same sums in the same order, or B = 0 would change bits.
        assert (adapted.tile, adapted.splits) == (bare.tile, bare.splits)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (product("nf4", (4096, 4096), 520), "cuBLAS is faster"),
        (product("nf4", (4096, 4100), 1), "multiple of 32"),
        (product("nf4", (128257, 4096), 8, transposed=True), "multiples of 64"),
        (product("nf4", (4096, 4096), 1, math=Math(torch.float32, torch.float32)), "16 bits"),
    ],
)
def test_a_refusal_names_its_cause(gpu, spec, reason):
    assert reason in tuning.choose(spec)
