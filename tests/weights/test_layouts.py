"""The tiled int8 layouts: read when labelled, noticed when not, and never imagined."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import safeq
from safeq import QuantizedWeight, QuantStateError
from safeq.weights.schemes import untile
from tests.builders import exact_weight, quantized_layer
from tests.weights.damage import tile

TILED = ["col32", "col_turing", "col_ampere"]
every_layout = pytest.mark.parametrize("layout", TILED)


@every_layout
def test_against_the_output_of_bitsandbytes_kernels(layout, device):
    recorded = load_file(Path(__file__).parents[1] / "data" / "int8_layouts.safetensors")
    names = [key.removesuffix(".row") for key in recorded if key.endswith(".row")]
    assert len(names) == 9
    for name in names:
        matrix, tiled = recorded[f"{name}.row"].to(device), recorded[f"{name}.{layout}"].to(device)
        assert torch.equal(tile(matrix, layout), tiled)
        for label in layout, torch.tensor(TILED.index(layout) + 1, dtype=torch.uint8):
            saved = {"weight": tiled, "SCB": torch.ones(len(matrix)), "weight_format": label}
            weight = QuantizedWeight.from_state_dict(saved, shape=matrix.shape)
            assert torch.equal(untile(weight.data, weight.format.layout, *weight.shape), matrix)


@every_layout
@pytest.mark.parametrize("shape", [(96, 128), (37, 101)])
def test_patch_untiles_live_state_once(layout, shape, device):
    layer = quantized_layer("int8_warm", device, shape=shape)
    exact = exact_weight(layer)
    layer.weight.data = layer.state.CxB = tile(layer.weight.data, layout)
    layer.state.CB, layer.state.SB = None, (torch.Size(shape), layout)
    assert QuantizedWeight.from_layer(layer).format.layout == layout
    assert [finding.code for finding in safeq.patch(layer).findings] == ["tiled-layout"]
    assert torch.equal(exact_weight(layer), exact)
    assert safeq.patch(layer).findings == []


@every_layout
@pytest.mark.parametrize("shape", [(96, 128), (37, 101)])
def test_unlabelled_tiles_are_repaired_or_named(layout, shape, device):
    layer = quantized_layer("int8", device, shape=shape)
    exact = exact_weight(layer)
    layer.weight.data = tile(layer.weight.data, layout)
    if layout != "col_turing" and shape == (96, 128):  # these two differ only in row order
        with pytest.raises(QuantStateError, match="safeq convert"):
            safeq.patch(layer)
    else:
        safeq.patch(layer)
        assert torch.equal(exact_weight(layer), exact)


@pytest.mark.parametrize("shape", [(2, 64), (8, 64), (32, 32), (32, 64), (32, 512), (64, 256)])
def test_healthy_layers_are_never_accused(shape, device):
    for seed in range(20):
        layer = quantized_layer("int8", shape=shape, seed=seed, quantize=False)
        layer.weight.data[seed % shape[0]] = 0
        layer.to(device)
        foreign = torch.randint(-127, 128, shape, dtype=torch.int8, device=device)
        for data in layer.weight.data, foreign:
            layer.weight.data = data
            assert QuantizedWeight.from_layer(layer).format.layout == "row"
