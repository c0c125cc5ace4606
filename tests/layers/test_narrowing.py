"""Stochastic rounding into 16 bits keeps a change that is smaller than their last bit."""

import pytest
import torch

import safeq
from safeq.merging.math import Sum, Tally
from safeq.nn.merged import Merged
from safeq.weights import rounding
from safeq.weights.rounding import HALVES, narrow, round_stochastically
from tests.builders import quantized_layer

SIZE = 512


def step_of(size, device="cpu"):
    A, B = torch.randn(4, SIZE, device=device), torch.randn(SIZE, 4, device=device)
    return Merged("a", A, B, size / 2, None, None)


def share(moved, change):
    return float((moved.double() * change).sum() / change.double().square().sum())


@pytest.mark.parametrize("dtype", HALVES)
def test_each_value_goes_to_a_neighbour_as_often_as_it_is_near(device, dtype):
    tiny, most = torch.finfo(dtype).smallest_normal / 8, torch.finfo(dtype).max
    low = torch.tensor([0, tiny, 1 - torch.finfo(dtype).eps / 2, 1, 300], dtype=dtype)
    high = torch.nextafter(low, torch.tensor(torch.inf, dtype=dtype))
    low, high = (torch.cat([ends, -ends]).double().to(device) for ends in (low, high))
    for odds in 0, 0.125, 0.75:
        values = low.lerp(high, odds).float().expand(1 << 14, -1)
        result = round_stochastically(values, dtype, 0, 1)
        assert ((result == low) | (result == high)).all()
        assert ((result == high).float().mean(0) - odds).abs().max() <= (0.015 if odds else 0)
    beyond = torch.full((64, 64), most * (1 + torch.finfo(dtype).eps / 8), device=device)
    assert (round_stochastically(beyond, dtype, 0, 1) == most).all()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", [*HALVES, "nf4", "nf4_nested", "fp4", "int8"], ids=str)
def test_a_weak_adapter_survives_on_every_base(kind, dtype):
    if isinstance(kind, str):
        base = safeq.QuantizedWeight.from_layer(quantized_layer(kind, "cpu", shape=(SIZE, SIZE)))
    else:
        base = torch.randn(SIZE, SIZE).to(kind)
    bare = Sum(base).dense(dtype)
    size = 0.03 * torch.finfo(dtype).eps * float(bare.float().abs().mean())
    step = step_of(size)
    moved = Sum(base, (step,)).dense(dtype).double() - bare
    assert share(moved, step.scaling * step.B @ step.A) == pytest.approx(1, abs=0.08)
    assert torch.equal(Sum(base, (step_of(0),)).dense(dtype), bare)


def test_the_draws_follow_the_adapter_and_not_the_chunks(monkeypatch):
    base, step = torch.ones(SIZE, SIZE, dtype=torch.bfloat16), step_of(1e-4)
    state, first = torch.get_rng_state(), Sum(base, (step,)).dense(base.dtype)
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.setattr(rounding, "_CPU_CHUNK", 3000)
    assert torch.equal(Sum(base, (step,)).dense(base.dtype), first)
    other = Sum(base, (step._replace(B=1.001 * step.B),)).dense(base.dtype)
    assert ((first != base) & (other != base)).sum() < 0.2 * (first != base).sum()


@pytest.mark.parametrize("dtype", HALVES)
def test_narrow_keeps_a_small_change_and_otherwise_only_casts(dtype):
    values = torch.randn(3, 200, SIZE)
    for unchanged in (
        values,
        values.relu(),
        values.bfloat16().float() * 2**-12,
        values.half().float(),
    ):
        assert torch.equal(narrow(unchanged, dtype), unchanged.to(dtype))
    base = values.to(dtype).float()
    change = 0.03 * torch.finfo(dtype).eps * base * torch.randn_like(base)
    assert share((base + change).to(dtype) - base, change) < 0.01
    assert share(narrow(base + change, dtype) - base, change) == pytest.approx(1, abs=0.05)


def test_the_reported_share_and_noise_are_those_of_the_result():
    total = Sum(torch.randn(SIZE, SIZE).bfloat16(), (step := step_of(3e-4),))
    (kept := Tally()).add(total, torch.bfloat16)
    change = step.scaling * step.B @ step.A
    error = total.dense(torch.bfloat16).float() - total.base - change
    assert kept.share == pytest.approx(1, abs=0.1)
    assert kept.noise == pytest.approx(float(error.norm() / change.norm()) / SIZE**0.5, rel=0.1)
