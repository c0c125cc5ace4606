"""After a layer's first call on a GPU, no other length compiles a kernel. Nothing is launched."""

import random

import pytest
import torch

from safeq.backends import cuda, self_test, triton
from safeq.backends.specs import ComputeDtypes, row_bucket
from safeq.ops.backward import GradientRequest, Side
from safeq.ops.planning import MatmulRequest, plan_for
from safeq.weights import Format
from tests.kernels.cards import profile

CPU, BF16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float32


@pytest.fixture
def checked(fresh_dispatcher, monkeypatch):
    """The backend of each variant that the dispatcher compiles and tests."""
    names = []
    fresh_dispatcher.profile = lambda device: profile("H100")
    fresh_dispatcher._bind = lambda name, spec, variant: name
    monkeypatch.setattr(self_test, "run", lambda spec, name, library: names.append(name))
    for backend in (cuda, triton):
        monkeypatch.setattr(backend, "unavailable", lambda profile, forced: None)
    return names


@pytest.mark.parametrize("with_nvcc", [True, False])
@pytest.mark.parametrize("shape", [(14336, 4096), (1024, 4096), (576, 1536)], ids=str)
@pytest.mark.parametrize(
    ("rank", "mask", "dtype"),
    [(16, None, BF16), (16, None, FP32), (64, None, BF16), (128, "hashed", BF16)],
    ids=str,
)
def test_a_new_length_compiles_nothing(checked, monkeypatch, with_nvcc, shape, rank, mask, dtype):
    if not with_nvcc:
        monkeypatch.setattr(cuda, "unavailable", lambda profile, forced: "no nvcc")
    form, dtypes = Format("nf4", *shape, BF16, 64, 256), ComputeDtypes.uniform(BF16)
    sides = sorted([Side(shape[0], dtype, False), Side(shape[1], dtype, True)])

    def step(rows):
        rows = row_bucket(rows)
        for back in (False, True):
            plan_for(
                MatmulRequest(
                    CPU, rows, form, dtypes, dtype, dtype, None, back, rank, FP32, mask, back
                )
            )
        plan_for(GradientRequest(CPU, rows, dtypes, rank, FP32, mask, None, *sides))

    step(300)
    assert "triton" in checked
    checked.clear()
    draw = random.Random(0)
    for _ in range(200):
        step(int(2 ** draw.uniform(0, 17)))
    assert "triton" not in checked
    assert len(checked) <= 6  # CUDA tiles, which need no compiling
