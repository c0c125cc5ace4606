"""`shared_outputs` gives what calling the layers would, or says why it cannot."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.functional import silu

import safeq
from safeq import backends
from safeq.nn.shared import gated_output, shared_outputs
from tests.builders import Projection, quantized_layer, with_lora
from tests.layers.paths import assert_exact, inputs


def siblings(device, second="nf4_nested", **lora):
    """The first has an adapter, and the second a bias."""
    model = Projection(quantized_layer("nf4_nested", device))
    model.other = quantized_layer(second, device, bias=True, seed=1)
    adapted = with_lora(model, target_modules=["proj"], **lora)
    safeq.patch(adapted)
    return [model.proj, model.other]


def test_outputs_are_the_layers_own(device):
    layers, x = siblings(device, lora_dropout=0.25), inputs(device)
    torch.manual_seed(0)
    want = [layer(x) for layer in layers]
    torch.manual_seed(0)
    for got, own in zip(shared_outputs(layers, x), want, strict=True):
        assert_exact(got, own)
        assert got.requires_grad == own.requires_grad


@pytest.mark.parametrize("training", [False, True])
def test_the_gated_form(device, training):
    (gate, up), x = siblings(device), inputs(device, shape=(1, 128))
    with torch.set_grad_enabled(training):
        y = gated_output(gate, up, x, "silu", lambda g, u: silu(g) * u)
    assert_exact(y, silu(gate(x)) * up(x))
    assert y.requires_grad == training


def test_a_sequence_has_the_same_values_without_gradients(device):
    (gate, up), x = siblings(device), inputs(device, shape=(1, 2, 128))
    combine = mock.Mock(side_effect=lambda g, u: silu(g) * u)
    y = gated_output(gate, up, x, "silu", combine)
    with torch.no_grad():
        assert torch.equal(gated_output(gate, up, x, "silu", combine), y)
    assert combine.call_count == 2


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({}, lambda layers: layers[1].register_forward_hook(print), "hooked"),
        ({}, lambda layers: layers[0].lora_A["default"].register_forward_hook(print), "hooked"),
        ({}, lambda layers: layers.append(nn.Linear(128, 8)), "Linear"),
        ({}, lambda layers: layers[0].merge(), "merged"),
        ({}, lambda layers: setattr(layers[1], "compute_dtype", torch.float32), "differ"),
        ({"second": "fp4"}, len, "differ"),
        ({"use_dora": True}, len, "DoRA"),
    ],
)
def test_a_refusal_computes_nothing(device, options, change, reason):
    layers = siblings(device, **options)
    change(layers)
    with backends.record() as launched:
        assert reason in shared_outputs(layers, inputs(device))
    assert launched == []


def test_bad_input_raises_as_a_layer_does(device):
    with pytest.raises(ValueError, match=r"needs \[..., 128\]"):
        shared_outputs(siblings(device), inputs(device, shape=(2, 64)))
