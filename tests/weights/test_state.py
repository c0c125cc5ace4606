"""Unusual state gives the right weight, and damaged state a named error."""

import copy
import pickle

import bitsandbytes as bnb
import pytest
import torch
from torch import nn

import safeq
from safeq import QuantizedWeight, QuantStateError
from safeq.weights import current_weight, signature
from tests.builders import FORMATS, exact_weight, quantized_layer, relative_error
from tests.weights.damage import FATAL, FOREIGN, RECOVERABLE

# Scales that passed through bfloat16 keep 8 bits.
SCALE_ROUNDING = 2**-8


def network(kind, device, **options):
    return nn.ModuleDict({"proj": quantized_layer(kind, device, **options)})


def applied(layer):
    """The weight that a forward pass multiplies by."""
    with torch.no_grad():
        layer.compute_dtype = torch.float32
        return layer(torch.eye(layer.in_features, device=layer.weight.device)).T


@pytest.mark.parametrize("storage", [torch.uint8, torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("blocksize", [64, 256, 4096])
@pytest.mark.parametrize("kind", ["nf4", "fp4_nested"])
def test_healthy_4bit_state_is_shared_and_needs_no_repair(kind, blocksize, storage, device):
    layer = quantized_layer(kind, device, blocksize=blocksize, quant_storage=storage)
    assert safeq.patch(layer).findings == []
    for weight in current_weight(layer), QuantizedWeight.from_state_dict(layer.state_dict()):
        assert weight.data.data_ptr() == layer.weight.data_ptr()
        assert weight.shape == (96, 128)
        stock = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert torch.equal(safeq.dequantize(weight), stock)


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (37, 101)])
@pytest.mark.parametrize("kind", ["nf4", "fp4_nested", "int8"])
def test_odd_shapes(kind, shape, device):
    layer = quantized_layer(kind, device, shape=shape, dtype=torch.float32)
    assert relative_error(safeq.dequantize(layer), exact_weight(layer)) < 1e-6


@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.parametrize("kind", ["nf4", "nf4_nested", "fp4", "nf4_bf16store", "int8"])
def test_constant_weights_are_healthy(kind, fill, device):
    layer = quantized_layer(kind, quantize=False)
    layer.weight.data.fill_(fill)
    assert safeq.patch(layer.to(device)).findings == []
    assert torch.allclose(applied(layer).cpu(), torch.tensor(float(fill)))


@pytest.mark.parametrize("when", ["before patch", "after patch"])
@pytest.mark.parametrize("case", RECOVERABLE)
def test_surviving_information_is_used(case, when, device):
    kind, damage = RECOVERABLE[case]
    layer = quantized_layer(kind, device, dtype=torch.float32)
    exact = exact_weight(layer)
    if when == "after patch":
        safeq.patch(layer)
    damage(layer)
    if when == "before patch":
        safeq.patch(layer)
    assert relative_error(applied(layer), exact) < SCALE_ROUNDING

    safeq.unpatch(layer)  # the repair is written back, for stock's sake too
    assert relative_error(exact_weight(layer), exact) < SCALE_ROUNDING
    assert [f for f in safeq.check(layer).findings if f.code != "nothing-trainable"] == []


@pytest.mark.parametrize("when", ["before patch", "after patch"])
@pytest.mark.parametrize("case", FATAL)
def test_lost_information_is_named(case, when, device):
    kind, damage, code = FATAL[case]
    model = network(kind, device)
    if when == "after patch":
        safeq.patch(model)
    damage(model.proj)
    for _ in range(2):
        with pytest.raises(QuantStateError) as caught:
            applied(model.proj) if when == "after patch" else safeq.patch(model)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.layer, error.code) == ("proj", code)
    assert all(part in str(error) for part in (error.field, error.found, error.remedy, "proj"))


@pytest.mark.parametrize("then", [lambda m: m, copy.deepcopy, nn.Module.half])
@pytest.mark.parametrize("case", FOREIGN)
def test_half_of_another_layer_is_refused(case, then, device):
    kind, damage = FOREIGN[case]
    layer = quantized_layer(kind, device)
    safeq.patch(layer)
    damage(layer)
    with pytest.raises(QuantStateError, match="another layer"):
        applied(then(layer))


def test_two_layers_cannot_share_scales(device):
    model = nn.Sequential(*(quantized_layer("nf4", device, seed=seed) for seed in (0, 1)))
    model[1].weight.quant_state = model[0].weight.quant_state
    with pytest.raises(QuantStateError, match="that 0 uses"):
        safeq.patch(model)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_whole_new_weight_is_followed(kind, device):
    layer, other = (quantized_layer(kind, device, seed=s, dtype=torch.float32) for s in (0, 7))
    safeq.patch(layer)
    layer.weight = other.weight
    if kind == "int8_warm":
        layer.state = other.state
    assert relative_error(applied(layer), exact_weight(other)) < 1e-6


def test_deliberate_edits_are_followed(device):
    layer = quantized_layer("nf4", device, dtype=torch.float32)
    safeq.patch(layer)
    state = layer.weight.quant_state
    for change in (
        lambda: state.absmax.mul_(torch.rand_like(state.absmax)),
        lambda: setattr(state, "absmax", state.absmax * 2),
        lambda: setattr(state, "code", torch.linspace(-1, 1, 16, device=device)),
    ):
        change()
        assert relative_error(applied(layer), exact_weight(layer)) < 1e-6
    assert current_weight(layer).format.kind == "custom"


def test_a_failed_patch_repairs_nothing(device):
    model = nn.Sequential(quantized_layer("nf4", device), quantized_layer("int8", device))
    state = model[0].weight.quant_state
    state.absmax, model[1].weight.SCB = state.absmax.half(), None
    with pytest.raises(QuantStateError):
        safeq.patch(model)
    assert model[0].weight.quant_state.absmax.dtype == torch.float16
    assert type(model[0]) is bnb.nn.Linear4bit


@pytest.mark.parametrize("kind", ["nf4_nested", "nf4_bf16store", "int8"])
def test_a_layer_never_quantized_is_quantized(kind):
    layer, twin = quantized_layer(kind, quantize=False), quantized_layer(kind)
    assert [finding.code for finding in safeq.patch(layer).findings] == ["never-quantized"]
    assert layer.weight.dtype == twin.weight.dtype
    assert torch.equal(exact_weight(layer), exact_weight(twin))


def test_has_fp16_weights_trains_its_floats(device):
    layer = quantized_layer("int8", device, has_fp16_weights=True, dtype=torch.float32)
    safeq.patch(layer)
    x = torch.randn(4, 128, device=device)
    y = layer(x)
    y.sum().backward()
    assert relative_error(y, x.double() @ layer.weight.double().T) < 1e-6
    assert relative_error(layer.weight.grad, x.sum(0).expand(96, -1)) < 1e-6


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_an_unchanged_layer_is_not_read_again(kind, inference, device):
    with torch.inference_mode(inference):
        layer = quantized_layer(kind, device)
        safeq.patch(layer)
        before, view = signature(layer), current_weight(layer)
        layer(torch.ones(1, 128, device=device, dtype=torch.bfloat16))
    assert signature(layer) == before
    assert current_weight(layer) is view


def test_lent_bytes_reuse_the_validated_scales(device):
    layer = quantized_layer("nf4_bf16store", device)
    safeq.patch(layer)
    tables, packed = current_weight(layer).tables, layer.weight.data
    del layer.weight
    for _ in range(2):
        layer.weight = packed.clone()  # as FSDP does for each call
        assert current_weight(layer).tables is tables
        assert current_weight(layer).data.data_ptr() == layer.weight.data_ptr()
