"""Merging adapters into experts, dense and in 4 bits."""

import contextlib
import copy
import functools
import types

import pytest
import torch
from transformers import AutoModelForCausalLM

import safeq
from safeq.weights import current_weight
from tests.builders import quantization_config, quantized_layer, relative_error
from tests.experts.models import (
    STACKS,
    decoded,
    first_experts,
    load,
    logits,
    packed_names,
    parametrized,
    with_adapter,
)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_merged_model_is_stock_and_survives_saving(kind, checkpoints, tmp_path):
    dense, folder = checkpoints(kind)
    model = with_adapter(with_adapter(load(folder)), "other", seed=2, r=3)
    model.base_model.set_adapter(["default", "other"])
    expected, merged = logits(model), safeq.merge(model)
    assert [type(m) for m in merged.modules()] == [type(m) for m in dense.modules()]
    merged.save_pretrained(tmp_path)
    for result in (merged, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert relative_error(logits(result), expected) < 1e-5


def test_merge_and_unload_takes_the_named_adapter(folder):
    model = with_adapter(with_adapter(load(folder)), "other", seed=2)
    model.set_adapter("other")
    expected = logits(model)
    model.set_adapter("default")
    assert relative_error(logits(model.merge_and_unload(adapter_names=["other"])), expected) < 1e-5


def test_a_merge_that_fails_changes_nothing(folder):
    model = with_adapter(load(folder))
    expected, names = logits(model), packed_names(model)
    factor = model.base_model.model.model.layers[1].mlp.experts.lora_B.default.weight.data
    value, factor[0, 0] = factor[0, 0].item(), torch.nan
    for merge in (lambda: safeq.merge(model), model.merge_adapter):
        with pytest.raises(ValueError, match="NaNs detected"):
            merge()
    factor[0, 0] = value
    assert packed_names(model) == names
    assert not any(getattr(module, "merged", False) for module in model.modules())
    assert torch.equal(logits(model), expected)


def test_transformers_dequantize_gives_dense_experts(dense, folder, tmp_path):
    model = load(folder)
    expected = logits(decoded(dense, model))
    model.dequantize().save_pretrained(tmp_path)
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), expected) < 1e-5


def visible(model):
    return safeq.dequantize(current_weight(first_experts(model).stacks()[1]), torch.float32)


def share_kept(model, before, delta):
    """How much of `delta` is in the change of a stack's packed bytes."""
    change = (visible(model) - before).flatten()
    return (change @ delta.flatten() / delta.square().sum()).item()


def adapted(folder):
    model = with_adapter(load(folder))
    wrapper = model.base_model.model.model.layers[0].mlp.experts
    assert wrapper.parameter_name == "down_proj"
    return model, visible(model), wrapper.get_delta_weight("default").detach()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_merge_adapter_shows_in_the_bytes_and_is_undone_exactly(kind, checkpoints):
    model, before, delta = adapted(checkpoints(kind)[1])
    expected = logits(model)
    with model.disable_adapter():
        bare = logits(model)
    model.merge_adapter()
    assert share_kept(model, before, delta) == pytest.approx(1, abs=0.02)
    for each in (model, copy.deepcopy(model)):
        assert torch.equal(logits(each), expected)
    assert relative_error(logits(safeq.merge(copy.deepcopy(model))), expected) < 1e-5
    model.unmerge_adapter()
    assert torch.equal(visible(model), before)
    assert torch.equal(logits(model), expected)
    model.merge_adapter()
    with model.disable_adapter():
        assert torch.equal(logits(model), bare)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_merged_experts_keep_the_adapter_through_saving(kind, checkpoints, tmp_path):
    model, before, delta = adapted(checkpoints(kind)[1])
    expected, tensors = logits(model), copy.deepcopy(model.state_dict())
    model.merge_adapter()
    with pytest.raises(RuntimeError, match=r"Cannot load .*experts.* while"):
        model.load_state_dict({k: v for k, v in tensors.items() if "experts" in k}, strict=False)
    base = model.unload()
    assert torch.equal(logits(base), expected)
    with pytest.raises(RuntimeError, match="would change the outputs"):
        safeq.unpatch(base)
    base.save_pretrained(tmp_path)
    again = safeq.load(tmp_path, device_map="cpu")
    assert share_kept(again, before, delta) == pytest.approx(1, abs=0.02)


def test_a_merge_that_fails_halfway_is_undone(folder):
    model, before, _ = adapted(folder)
    last = model.base_model.model.model.layers[1].mlp.experts
    for factors in (last.lora_A, last.lora_B):
        factors.default.weight.data *= 1e25  # finite, but not their product
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_adapter()
    assert torch.equal(visible(model), before)
    assert not any(stack.merged_terms for _, stack in safeq.experts.stacks(model))


def small_adapter(folder):
    """An adapter of about a hundredth of the weights, and the first stack without and with it."""
    model, before, _ = adapted(folder)
    for name, parameter in model.named_parameters():
        parameter.data *= 0.05 if "lora_B" in name else 1
    exact = safeq.merge(copy.deepcopy(model)).model.layers[0].mlp.experts.down_proj
    return model, before, exact.flatten(0, 1) - before


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_quantized_merge_keeps_the_adapter_through_saving(kind, checkpoints, tmp_path):
    model, before, delta = small_adapter(checkpoints(kind)[1])
    merged = safeq.merge(model, quantized=True)
    assert packed_names(merged) == packed_names(load(checkpoints(kind)[1]))
    assert share_kept(merged, before, delta) == pytest.approx(1, abs=0.1)
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(safeq.load(tmp_path, device_map="cpu")), logits(merged))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_load_keeps_the_adapter_of_densely_merged_experts(kind, checkpoints, tmp_path):
    model, before, delta = small_adapter(checkpoints(kind)[1])
    dense = safeq.merge(model)
    dense.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert share_kept(again, before, delta) == pytest.approx(1, abs=0.1)
    # Saved by expert or held as one stack, the same values give the same bits.
    safeq.experts.quantize(dense.model.layers[0].mlp.experts)
    for ours, theirs in zip(
        first_experts(dense).stacks(), first_experts(again).stacks(), strict=True
    ):
        assert torch.equal(ours.weight.data, theirs.weight.data)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_that_stock_left_dense_stay_dense(kind, checkpoints, tmp_path):
    config = quantization_config("nf4", torch.float32)
    load_stock = functools.partial(AutoModelForCausalLM.from_pretrained, device_map="cpu")
    base = load_stock(checkpoints(kind)[1], quantization_config=config)
    with pytest.warns(UserWarning, match="dense-experts"):
        safeq.patch(base)
    model = with_adapter(base, target_modules=[])
    expected = logits(model)
    safeq.merge(model, quantized=True).save_pretrained(tmp_path)
    again = load_stock(tmp_path)
    with pytest.warns(UserWarning, match="dense-experts"):
        safeq.patch(again)
    assert relative_error(logits(again), expected) < 1e-5


def test_dense_experts_are_unmerged_exactly(folder):
    with pytest.warns(UserWarning, match="dense-experts"):
        model = with_adapter(load(folder, skip=["experts"]))
    expected, tensors = logits(model), copy.deepcopy(model.state_dict())
    model.merge_adapter()
    assert relative_error(logits(model), expected) < 1e-5
    model.unmerge_adapter()
    torch.testing.assert_close(model.state_dict(), tensors, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "targets"), [("qwen3_moe", STACKS), ("gpt_oss", STACKS[1:])])
def test_trl_sends_each_stack_to_vllm_in_its_shape_and_with_its_adapter(kind, targets, checkpoints):
    generation = pytest.importorskip("trl.generation.vllm_generation").VLLMGeneration
    if not hasattr(generation, "_iter_model_params"):
        pytest.skip("this TRL syncs through merge_adapter()")
    sender = object.__new__(generation)
    sender.model = copy.deepcopy(
        with_adapter(load(checkpoints(kind)[1]), target_parameters=targets)
    )
    sender._dist = types.SimpleNamespace(is_fsdp=False, gather_params=contextlib.nullcontext)
    sent = dict(sender._iter_named_params())
    merged = dict(safeq.merge(sender.model).named_parameters())
    torch.testing.assert_close(sent, merged)


@pytest.mark.parametrize("quantized", [False, True])
def test_experts_that_patch_has_not_adopted_are_refused(dense, quantized):
    model = parametrized(dense)
    model.lm_head = quantized_layer("nf4", shape=model.lm_head.weight.shape)
    with pytest.raises(TypeError, match=r"experts.*safeq\.patch"):
        safeq.merge(model, quantized=quantized)


def test_a_quantized_merge_that_fails_halfway_is_undone(folder):
    model, before, _ = adapted(folder)
    last = model.base_model.model.model.layers[1].mlp.experts
    for factors in (last.lora_A, last.lora_B):
        factors.default.weight.data *= 1e25
    tensors = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.experts.*NaNs detected"):
        safeq.merge(model, quantized=True)
    torch.testing.assert_close(model.state_dict(), tensors, rtol=0, atol=0)
    assert torch.equal(visible(model), before)
