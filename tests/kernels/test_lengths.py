"""After a layer's first call on a GPU, no other length compiles a kernel. Nothing is launched."""

import random

import pytest
import torch

from safeq.backends import cuda, ladder, probe, triton
from safeq.backends.specs import Math, row_bucket
from safeq.ops import choices
from safeq.weights import Format
from tests.kernels.test_tuning import GPUS

GPU, BF16, FP32 = torch.device("cuda", 0), torch.bfloat16, torch.float32


@pytest.fixture
def checked(monkeypatch):
    """The backend of each variant that the ladder compiles and checks."""
    names = []
    for name, empty in (("_chosen", {}), ("_verdicts", {}), ("_forced", None)):
        monkeypatch.setattr(ladder, name, empty)
    monkeypatch.setattr(ladder, "capturing", lambda device: False)
    monkeypatch.setattr(ladder, "_bind", lambda name, spec, variant: name)
    monkeypatch.setattr(probe, "disagreement", lambda spec, name: names.append(name))
    for backend in (cuda, triton):
        monkeypatch.setattr(backend, "unavailable", lambda device, forced: None)
        monkeypatch.setattr(backend.tuning, "hardware", lambda device: GPUS["H100"])
    return names


@pytest.mark.parametrize("with_nvcc", [True, False])
@pytest.mark.parametrize("shape", [(14336, 4096), (1024, 4096), (576, 1536)], ids=str)
@pytest.mark.parametrize(
    ("rank", "dropout", "dtype"),
    [(16, False, BF16), (16, False, FP32), (64, False, BF16), (128, True, BF16)],
    ids=str,
)
def test_a_new_length_compiles_nothing(
    checked, monkeypatch, with_nvcc, shape, rank, dropout, dtype
):
    if not with_nvcc:
        monkeypatch.setattr(cuda, "unavailable", lambda device, forced: "no nvcc")
    form, math = Format("nf4", *shape, BF16, 64, 256), Math(BF16, BF16)
    factors, sides = (rank, FP32, dropout), [(size, dtype) for size in sorted(shape, reverse=True)]

    def step(rows):
        rows = row_bucket(rows)
        for transposed in (False, True):
            choices.product(GPU, rows, form, math, factors, dtype, dtype, None, transposed)
        choices.gradients(GPU, rows, math, factors, *sides, shape[0] < shape[1])

    step(300)
    assert "triton" in checked
    checked.clear()
    draw = random.Random(0)
    for _ in range(200):
        step(int(2 ** draw.uniform(0, 17)))
    assert "triton" not in checked
    assert len(checked) <= 6  # CUDA tiles, which need no compiling
