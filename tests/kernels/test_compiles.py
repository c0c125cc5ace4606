"""Every kernel that a card chooses for layers of real sizes compiles for it, and fits it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from safeq.backends import cuda, self_test
from tests import emulator
from tests.kernels.cards import NVIDIA, profile
from tests.kernels.workloads import chosen_variants

pytestmark = pytest.mark.slow
WITH_OWN_KERNELS = [card for card in NVIDIA if profile(card).unsupported_gpu is None]


def compiled_kernels(*arguments):
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.offline", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return " ".join(name.removesuffix("_kernel") for name in run.stdout.split())


@pytest.mark.parametrize("card", WITH_OWN_KERNELS)
def test_the_chosen_triton_kernels_compile_and_fit(card):
    kernels = "combine dequantize expand matmul move norms outer project scale_back scale"
    assert compiled_kernels(card) == f"{kernels} sum_splits transpose"


def test_shared_launches_compile_without_spills():
    assert compiled_kernels("A100", "shared") == "matmul outer project sum_splits"


@pytest.mark.parametrize("card", ["A100", "RTX 4090", "H100"])
def test_the_int8_matmul_compiles_to_int8_tensor_cores_without_spills(card):
    assert compiled_kernels(card, "int8") == "matmul_int8 rotate_rows rotate_weight"


@pytest.mark.parametrize("card", WITH_OWN_KERNELS)
def test_the_chosen_cuda_kernels_pass_their_self_tests_and_fit(card, emulate):
    gpu = profile(card)
    emulate(architecture := 90 if gpu.capability == 90 else 80)
    asked, chosen = emulator.largest_shared_bytes(architecture), chosen_variants(gpu, "cuda")
    assert {spec.kernel for spec, _ in chosen} == set(cuda.KERNELS)
    for spec, variant in chosen:
        asked.value = 0
        assert self_test.run(spec, cuda.bind(spec, variant), library=False) is None, (spec, variant)
        assert asked.value <= gpu.shared_bytes, (spec, variant)
