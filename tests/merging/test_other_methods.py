"""Merging peft's methods other than LoRA into quantized layers."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers

import safeq
from tests.builders import (
    Projection,
    exact_weight,
    quantized_layer,
    relative_error,
    tiny_llama,
    token_batch,
)
from tests.layers.paths import inputs

METHODS = {
    "OFT": lambda **options: peft.OFTConfig(oft_block_size=16, **options),
    "VeRA": lambda **options: peft.VeraConfig(r=8, **options),
    "RoAd": lambda **options: peft.RoadConfig(group_size=32, **options),
    "HiRA": lambda **options: peft.HiraConfig(**options),
    "IA3": lambda **options: peft.IA3Config(feedforward_modules=[], **options),
}


def adapted(model, method, targets, size=0.05):
    if method == "HiRA" and not hasattr(peft, "HiraConfig"):
        pytest.skip("it came with a later peft")
    model = peft.get_peft_model(model, METHODS[method](target_modules=targets))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    return model


def projection(method, kind="nf4", device="cpu", size=0.05, **options):
    layer = quantized_layer(kind, device, dtype=torch.float32, bias=True, **options)
    safeq.patch(model := adapted(Projection(layer), method, ["proj"], size))
    return model


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("method", METHODS)
def test_the_dense_layer_computes_the_same(device, method, kind):
    model, x = projection(method, kind, device), inputs(device, torch.float32)
    expected = model(x)
    assert relative_error(model.proj.base_layer(x), expected) > 1e-4
    for dense in safeq.merge(copy.deepcopy(model)), model.merge_and_unload():
        assert type(dense.proj) is torch.nn.Linear
        assert relative_error(dense(x), expected) < 1e-6


@pytest.mark.parametrize("patch_first", [False, True])
def test_the_dense_model_survives_saving(device, patch_first, tmp_path):
    model, batch = tiny_llama("nf4", device, dtype=torch.float32), token_batch(device)
    if patch_first:
        safeq.patch(model)
    model = adapted(model, "OFT", ["q_proj", "down_proj", "lm_head"])
    if not patch_first:
        safeq.patch(model)
    expected = model(**batch).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert relative_error(loaded(**batch).logits, expected) < 1e-5


@pytest.mark.parametrize(("quantized", "size"), [(True, 1e-2), (False, 1e-4)])
def test_a_weak_adapter_survives_the_rounding(device, quantized, size):
    model = projection("RoAd", "fp4", device, size, shape=(256, 512))
    before = exact_weight(model.proj.base_layer)
    delta = safeq.merge(copy.deepcopy(model)).proj.weight - before
    layer = safeq.merge(model, quantized=quantized, dtype=torch.bfloat16).proj
    moved = exact_weight(layer) - before if quantized else layer.weight - before.bfloat16().double()
    assert 0.9 < (moved * delta).sum() / delta.square().sum() < 1.1


@pytest.mark.parametrize(
    ("effect", "error", "message"),
    [(None, ValueError, "does not compute"), (NotImplementedError, TypeError, "peft cannot merge")],
)
def test_a_method_whose_merge_is_wrong_or_missing_is_refused(effect, error, message):
    model, x = projection("RoAd"), inputs("cpu", torch.float32)
    expected = model(x)
    with (
        mock.patch.object(peft.tuners.road.layer.Linear, "merge", side_effect=effect),
        pytest.raises(error, match=f"Cannot merge proj.*{message}"),
    ):
        safeq.merge(model)
    assert torch.equal(model(x), expected)
    assert all(module.training for module in model.modules())


def test_a_merge_in_place_is_refused_before_any_layer_has_changed():
    model = torch.nn.Sequential(torch.nn.Linear(32, 128), quantized_layer())
    model.is_loaded_in_4bit = True
    safeq.patch(model := adapted(model, "RoAd", ["0", "1"]))
    with pytest.raises(TypeError, match=r"safeq\.merge"):
        model.merge_adapter()
    assert not any(status.merged_adapters for status in model.get_layer_status())


def test_an_adapter_that_is_not_finite_is_refused():
    model = projection("VeRA")
    model.proj.vera_lambda_b.default.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_and_unload()
