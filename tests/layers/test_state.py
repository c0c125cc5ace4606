"""A patched layer whose state changes: right outputs, or an error that names the cause."""

import copy
import io

import bitsandbytes as bnb
import pytest
import torch

import safeq
from safeq.weights import current_weight
from tests.builders import FORMATS, exact_output, lora_model, quantized_layer
from tests.layers.paths import assert_exact, inputs, projection, run


def patched(kind, device, **options):
    """A model that has run once, its input and the float64 output."""
    model, x = lora_model(kind, device, bias=True, **options), inputs(device)
    exact = exact_output(projection(model), x)
    safeq.patch(model)
    model(x)
    return model, x, exact


def packed_bytes(model):
    return projection(model).base_layer.weight.data.flatten().view(torch.uint8).cpu().clone()


def pickled(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize("kind", FORMATS)
def test_casts_and_moves_keep_the_bytes_and_the_outputs(device, kind):
    model, x, exact = patched(kind, device)
    before = packed_bytes(model)
    for change, dtype in (
        (model.float, torch.float32),
        (model.half, torch.float16),
        (lambda: model.cpu().to(device), torch.float16),
        (lambda: model.to(device, torch.bfloat16), torch.bfloat16),
    ):
        change()
        assert torch.equal(packed_bytes(model), before)
        assert_exact(run(model, x.to(dtype), ["fused"]), exact)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("strict", [False, True])
def test_load_state_dict_takes_effect(device, kind, strict):
    model, x, _ = patched(kind, device)
    donor = lora_model(kind, device, bias=True, seed=7)
    model.load_state_dict(donor.state_dict(), strict=strict)
    assert_exact(run(model, x, ["fused"]), exact_output(projection(donor), x))


@pytest.mark.parametrize(("kind", "key"), [("nf4_nested", "weight.nested_absmax"), ("int8", "SCB")])
def test_bytes_without_their_scales_are_refused(device, kind, key):
    model, x, exact = patched(kind, device)
    tensors = quantized_layer(kind, device, bias=True, seed=7).state_dict()
    del tensors[key]
    with pytest.raises(safeq.QuantStateError):
        projection(model).base_layer.load_state_dict(tensors, strict=False)
    assert_exact(run(model, x, ["fused"]), exact)


@pytest.mark.parametrize("kind", ["nf4", "nf4_nested", "int8", "int8_warm"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_are_patched_and_share_nothing(device, kind, duplicate):
    model, x, exact = patched(kind, device)
    twin = duplicate(model)
    assert_exact(run(twin, x, ["fused"]), exact)
    safeq.unpatch(twin)
    with pytest.warns(UserWarning, match="rounding"):
        twin.merge_adapter()  # peft's own merge writes through every reference it holds
    for tensor in twin.state_dict().values():
        tensor.zero_()
    assert_exact(run(model, x, ["fused"]), exact)
    safeq.unpatch(model)
    assert_exact(exact_output(projection(model), x), exact, torch.float64)


def test_damage_after_patch_names_the_layer(device):
    model, x, _ = patched("nf4_nested", device)
    projection(model).base_layer.weight.quant_state.state2 = None
    with pytest.raises(safeq.QuantStateError, match=r"base_model\.model\.proj"):
        model(x)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_replaced_weight_or_base_layer_is_picked_up(device, kind):
    model, x, _ = patched(kind, device)
    layer = projection(model)
    layer.base_layer = quantized_layer(kind, device, seed=7)
    exact = exact_output(layer, x)
    assert_exact(run(model, x, ["fused"]), exact)
    donor = quantized_layer(kind, device, seed=8)
    exact += exact_output(donor, x) - exact_output(layer.base_layer, x)
    layer.base_layer.weight = donor.weight
    assert_exact(run(model, x, ["fused"]), exact)


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_an_unchanged_layer_is_not_validated_again(device, kind):
    model, x, _ = patched(kind, device)
    base = projection(model).base_layer
    view = current_weight(base)
    model(x).sum().backward()
    model.state_dict()
    assert current_weight(base) is view


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_model_made_under_inference_mode(device, kind):
    with torch.inference_mode():
        model, x, exact = patched(kind, device)
        assert_exact(run(model, x, ["fused"]), exact)


def test_has_fp16_weights_gets_its_weight_gradient(device):
    model, x = lora_model("int8", device, has_fp16_weights=True), inputs(device)
    layer = projection(model)
    assert isinstance(layer.base_layer, bnb.nn.Linear8bitLt)
    weight = layer.base_layer.weight.requires_grad_()
    assert "has_fp16_weights" in str(safeq.patch(model))
    upstream = inputs(device, shape=(2, 8, 96))
    y = model(x)
    y.backward(upstream)
    delta = 2 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    assert_exact(y, x.double() @ (weight.double() + delta).T)
    assert_exact(weight.grad, upstream.flatten(0, 1).double().T @ x.flatten(0, 1).double())


def replicate(module, device):
    """What `torch.nn.parallel.replicate` does for one device; it needs a GPU itself."""
    if device.type == "cuda":
        return torch.nn.parallel.replicate(module, [device.index or 0])[0]
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        setattr(replica, name, replicate(child, device))
    for name, parameter in module._parameters.items():
        if parameter is None:
            replica._parameters[name] = None
        else:
            setattr(replica, name, parameter.as_subclass(torch.Tensor).clone())
    return replica


@pytest.mark.parametrize("kind", ["nf4", "nf4_nested", "int8", "int8_warm"])
def test_data_parallel_replicas(device, kind):
    model, x, exact = patched(kind, device)
    y = run(replicate(projection(model), device), x, ["fused"])
    assert_exact(y, exact)
    y.sum().backward()
    assert projection(model).lora_A["default"].weight.grad.any()
    assert_exact(run(model, x, ["fused"]), exact)
