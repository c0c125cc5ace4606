"""Casts, moves, loads, copies and replicas of patched layers."""

import copy
import io
import weakref

import bitsandbytes as bnb
import pytest
import torch

import safeq
from safeq import QuantStateError
from safeq.weights import current_weight
from tests.builders import FORMATS, exact_weight, quantized_layer

every_format = pytest.mark.parametrize("kind", FORMATS)


def patched(kind, device, **options):
    layer = quantized_layer(kind, device, bias=True, **options)
    safeq.patch(layer)
    return layer


def holds(layer, exact):
    """Both safeq's view and bitsandbytes' own fields stand for `exact`."""
    decoded = safeq.dequantize(current_weight(layer), torch.float32).double()
    return torch.equal(exact_weight(layer), exact) and torch.allclose(decoded, exact, rtol=2**-8)


def unpickled(layer):
    buffer = io.BytesIO()
    torch.save(layer, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@every_format
def test_casts_and_moves_keep_the_bytes(kind, device):
    layer = patched(kind, device)
    parameter, exact = layer.weight, exact_weight(layer)
    layer.half().float().to(torch.bfloat16).type(torch.float16).cpu().share_memory()
    assert current_weight(layer).scales.device.type == "cpu"
    layer.to(device, torch.float64)
    assert layer.weight is parameter and layer.bias.dtype == torch.float64
    assert holds(layer, exact)


@every_format
def test_a_layer_on_meta_is_named_and_can_be_loaded(kind, device):
    layer = patched(kind, device)
    saved, exact = layer.state_dict(), exact_weight(layer)
    with pytest.raises(QuantStateError, match="meta"):
        current_weight(layer.to("meta"))
    layer.load_state_dict(saved, assign=True)
    assert holds(layer, exact)


@every_format
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("target", ["same kind", "other settings", "never quantized"])
def test_bytes_and_scales_load_together(kind, target, strict, device):
    source = quantized_layer(kind, device, bias=True)
    other = "fp4" if target == "other settings" and "int8" not in kind else kind
    layer = patched(other, device, seed=7)
    if target == "never quantized":
        layer.weight.data = torch.zeros(96, 128, device=device)
    exact, saved = exact_weight(source), source.state_dict()
    result = layer.load_state_dict(saved, strict=strict)
    assert not result.missing_keys and not result.unexpected_keys
    assert torch.equal(layer.bias, source.bias)
    assert layer.state_dict().keys() == saved.keys()
    for tensor in saved.values():
        tensor.zero_()
    assert holds(layer, exact)


@pytest.mark.parametrize("kind", ["nf4", "int8_warm"])
def test_float_weights_are_quantized_on_loading(kind, device):
    layer = patched(kind, device, seed=7)
    layer.load_state_dict({"weight": quantized_layer(kind, quantize=False).weight.data}, False)
    assert holds(layer, exact_weight(quantized_layer(kind, device)))


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_an_incomplete_load_leaves_the_layer_untouched(kind, device):
    layer, saved = patched(kind, device, seed=7), patched(kind, device).state_dict()
    exact, bias = exact_weight(layer), layer.bias.clone()
    needed = saved.keys() - {"bias", "weight_format", "weight.quant_map"}
    loads = [{k: v for k, v in saved.items() if k != key} for key in sorted(needed)]
    loads += [{"weight": saved["weight"]}, patched("fp4", device, shape=(96, 64)).state_dict()]
    for load in loads:
        with pytest.raises(QuantStateError):
            layer.load_state_dict(load, strict=False)
    with pytest.raises(RuntimeError, match="size mismatch for bias"):
        layer.load_state_dict(saved | {"bias": torch.zeros(3)})
    assert holds(layer, exact) and torch.equal(layer.bias, bias)


def test_stock_loads_what_a_repaired_layer_saves(device):
    layer = patched("nf4_nested", device)
    stock = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    layer.weight.quant_state.absmax = layer.weight.quant_state.absmax.float()
    saved = layer.state_dict()
    del saved["bias"]
    loaded = bnb.nn.Params4bit.from_prequantized(saved.pop("weight"), saved, device=device)
    assert torch.equal(bnb.functional.dequantize_4bit(loaded.data, loaded.quant_state), stock)


def test_damage_does_not_stop_the_rest_from_being_saved(device):
    layer = patched("nf4_nested", device)
    layer.weight.quant_state.state2 = None
    with pytest.warns(UserWarning, match="damaged"):
        assert layer.state_dict().keys() == {"weight", "bias"}


@every_format
@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
def test_copies_share_nothing(kind, duplicate, device):
    layer = patched(kind, device)
    exact, twin = exact_weight(layer), duplicate(layer)
    assert holds(twin, exact) and type(twin.weight) is type(layer.weight)
    assert getattr(twin.weight, "module", twin) is twin
    for tensor in twin.state_dict().values():
        tensor.zero_()
    assert holds(layer, exact)


@every_format
def test_data_parallel_replicas_find_their_scales(kind, device):
    layer = patched(kind, device)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight.data.clone(), layer.bias.data.clone()
    x = torch.randn(3, 128, device=device, dtype=torch.bfloat16)
    view = current_weight(layer)
    assert torch.equal(replica(x), layer(x))
    assert current_weight(layer) is view


def test_the_view_does_not_keep_an_offloaded_weight_alive(device):
    layer = patched("int8", device)
    data = weakref.ref(current_weight(layer).data)
    layer.weight = bnb.nn.Int8Params(layer.weight.data.to("meta"), requires_grad=False)
    assert data() is None
