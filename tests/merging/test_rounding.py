"""Stochastic rounding, judged on float64 values that bitsandbytes' own state decodes to."""

import pytest
import torch

import safeq
from safeq.weights import replace_weight, rounding
from tests.builders import exact_weight, quantized_layer

KINDS = ["nf4", "nf4_nested", "fp4", "fp4_nested", "nf4_bf16store", "int8"]


def rounded(layer, delta):
    def edit(rows, values):
        values += delta[rows]

    replace_weight(layer, rounding.requantize(safeq.QuantizedWeight.from_layer(layer), edit))
    assert safeq.patch(layer).findings == []
    return exact_weight(layer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [0.002, 0.05, 3])
def test_a_change_of_any_size_is_kept_on_average(device, kind, size):
    layer = quantized_layer(kind, device, shape=(1024, 1024))
    before = exact_weight(layer)
    delta = (size * before.std(1, keepdim=True) * torch.randn_like(before)).float()
    moved = rounded(layer, delta) - before
    products = moved * delta / delta.square().sum()
    standard_error = ((moved - delta) * delta).norm() / delta.square().sum()
    assert standard_error < 0.05
    assert abs(products.sum() - 1) < 4 * standard_error


@pytest.mark.parametrize("kind", ["nf4", "nf4_nested", "fp4_nested"])
def test_the_largest_values_can_grow_and_add_little_noise(device, kind):
    """They sit at the end of their blocks' range, where clamping would lose the change."""
    layer = quantized_layer(kind, device, shape=(2048, 512))
    before = exact_weight(layer)
    blocks = before.view(-1, 64)
    largest = (blocks.abs() == blocks.abs().amax(1, keepdim=True)).view_as(before)
    delta = (1e-3 * before * largest).float()
    moved = rounded(layer, delta) - before
    assert 0.85 < (moved * delta).sum() / delta.square().sum() < 1.15
    assert moved.norm() < 0.025 * before.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(256, 256), (7, 33)])
def test_no_change_moves_no_value(device, kind, shape):
    layer = quantized_layer(kind, device, shape=shape if kind != "nf4_bf16store" else (8, 36))
    before = exact_weight(layer)
    after = rounded(layer, torch.zeros_like(before))
    torch.testing.assert_close(after, before, rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["nf4", "fp4_nested", "int8"])
def test_chunks_reach_every_row_and_the_result_repeats(device, kind, monkeypatch):
    monkeypatch.setattr(rounding, "_CHUNK", 1000)
    monkeypatch.setattr(rounding, "_CPU_CHUNK", 1000)
    first, second = (quantized_layer(kind, device, shape=(1101, 96)) for _ in range(2))
    before = exact_weight(first)
    target, state = before.flip(0), torch.get_rng_state()
    after = rounded(first, target - before)
    assert torch.equal(after, rounded(second, target - before))
    assert torch.equal(torch.get_rng_state(), state)
    # No value is further off than the widest gap between codes, a third of the scale.
    assert (after - target).abs().max() < 0.35 * before.abs().max()
    assert (after - target).norm() < 0.3 * target.norm()
