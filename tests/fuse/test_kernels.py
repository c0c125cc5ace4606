"""The fused operations' kernels against the oracle: in Triton's interpreter, and on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from safeq.backends import cpu, self_test, triton
from safeq.backends.device import profile_of
from safeq.backends.oracle import Samples
from safeq.backends.specs import bind_torch
from safeq.backends.specs.attention import AttendSpec, RopeSpec
from safeq.backends.specs.fusion import GateSpec, NormSpec
from tests.kernels import cards

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32
# Channels, those that turn, and the tables' width.
ROTATIONS = (16, 16, 16), (20, 12, 12), (36, 36, 18)


def specs(profile):
    for kernel in "rms_norm", "add_rms_norm", "rms_norm_back":
        yield NormSpec(kernel, profile, 72, HALF, SINGLE, trained=True)
    yield NormSpec("rms_norm_back", profile, 64, SINGLE, SINGLE)
    yield NormSpec("rms_norm_back", profile, 2560, HALF, SINGLE)
    for kernel in "gate", "gate_back":
        yield from (GateSpec(kernel, profile, 72, HALF, name) for name in ("silu", "gelu_tanh"))
        yield GateSpec(kernel, profile, 2**16 + 64, HALF, "silu")  # too wide for one program
    for sizes, dtype in zip(ROTATIONS, (HALF, SINGLE, HALF), strict=True):
        for kernel in "rope", "rope_back":
            yield RopeSpec(kernel, profile, *sizes, HALF, dtype, dtype, by_head=dtype == SINGLE)
        yield RopeSpec("rope_write", profile, *sizes, HALF, dtype, dtype, one_token=True)
    yield from (AttendSpec("attend", profile, *sizes, HALF) for sizes in ((24, 3), (256, 1)))


def interpret_liger(monkeypatch):
    """An earlier test may have imported Liger, which then holds libdevice's own functions."""
    from liger_kernel.ops import fused_add_rms_norm, geglu, rms_norm
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    from tests.virtual_gpu.interpreter import complete

    monkeypatch.setattr(interpreter, "_implicit_cvt", interpreter._implicit_cvt)
    complete()
    for module, name in (rms_norm, "rsqrt"), (fused_add_rms_norm, "rsqrt"), (geglu, "tanh"):
        monkeypatch.setattr(module, name, getattr(libdevice, name))


def test_torch_and_triton_agree_with_the_oracle(device, monkeypatch):
    pytest.importorskip("liger_kernel")
    device = torch.empty(0, device=device).device
    profile = profile_of(device)
    if reason := triton.unavailable(profile, True):
        pytest.skip(reason)
    if profile.is_cpu:
        interpret_liger(monkeypatch)
    for spec in specs(profile):
        small = spec.miniature()
        for launcher in bind_torch(small), triton.bind(small, triton.choose(small)):
            assert self_test.run(small, launcher, library=False) is None, spec


def test_attentions_self_test_makes_a_split_take_several_tiles(monkeypatch):
    """Or a wrong rescaling of the earlier tiles' sums would pass on a card with many SMs."""
    compiled, grids = pytest.importorskip("safeq.backends.triton.compiled"), []
    monkeypatch.setattr(compiled.Compiled, "__call__", lambda _, grid, *a: grids.append(grid))
    small = AttendSpec("attend", cards.profile("H100"), 128, 4, HALF).miniature()
    triton.bind(small, triton.choose(small))(*Samples(small.profile.device).operands(small))
    assert 1 < grids[0][1] <= small.rows / 64


def test_attention_reads_nothing_that_the_mask_hides(device):
    profile = profile_of(torch.empty(0, device=device).device)
    if reason := triton.unavailable(profile, True):
        pytest.skip(reason)
    spec = AttendSpec("attend", profile, 16, 2, HALF)
    q, keys, values = (torch.randn(3, *s, 16).to(device, HALF) for s in ((2, 1), *[(1, 200)] * 2))
    mask = (torch.arange(200) < torch.tensor([0, 1, 130]).view(3, 1, 1, 1)).to(device)
    attend = triton.bind(spec, triton.choose(spec))
    clean = attend(q, keys, values, mask, 0.25)
    keys, values = (t.masked_fill(~mask.mT, torch.nan) for t in (keys, values))
    assert torch.equal(attend(q, keys, values, mask, 0.25), clean)
    assert not clean[0].any() and torch.equal(clean[1, 0, 0], values[1, 0, 0])


@pytest.mark.parametrize("dtype", [HALF, BRAIN, SINGLE])
def test_the_cpus_kernels_agree_with_the_oracle(dtype):
    profile = profile_of(torch.device("cpu"))
    if reason := cpu.unavailable(profile, False):
        pytest.skip(reason)
    norms = [NormSpec("rms_norm", profile, n, dtype, w) for n in (5, 200) for w in (dtype, SINGLE)]
    ropes = [RopeSpec("rope", profile, *sizes, *[dtype] * 3, one_token=True) for sizes in ROTATIONS]
    try:
        for name in cpu._extension().instruction_sets():
            cpu._extension().select(name)
            for spec in *norms, *ropes:
                launcher = cpu.bind(spec, cpu.choose(spec))
                assert self_test.run(spec.miniature(), launcher, library=False) is None, spec
    finally:
        cpu._extension().select(cpu.instruction_set())


@pytest.mark.slow
@pytest.mark.parametrize("card", ["A100", "RTX 5090"])
def test_the_fused_kernels_compile_and_fit(card):
    run = subprocess.run(
        [sys.executable, "-m", "tests.fuse.offline", card],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    names = ["attend", "merge_splits", "norm_back", "rope"]
    assert run.stdout.split() == [f"{name}_kernel" for name in names]
