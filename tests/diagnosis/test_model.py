"""Faults that lie between layers, sound models that only look faulty, and `patch`'s report."""

import copy
import gc
import re
import warnings
import weakref

import peft
import pytest
import torch
import transformers

import safeq
from tests.builders import (
    TINY_SIZES,
    quantization_config,
    quantized_layer,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.experts import models as experts


def findings(report):
    return {f.code: f for f in report.findings if f.code != "data-parallel"}


def named_by_both(model, code, *, warns):
    """The finding, which `check` and `patch` must agree on."""
    finding = findings(safeq.check(model))[code]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert findings(safeq.patch(model))[code] == finding
    assert any(code in str(warning.message) for warning in caught) == warns
    return finding


def quantized(architecture, folder, device, *, skip=None, **settings):
    config = transformers.AutoConfig.for_model(architecture, **TINY_SIZES | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    quantization = quantization_config("nf4")
    quantization.llm_int8_skip_modules = skip
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, device_map=device
    )


def share(model, part):
    sizes = {name: p.nbytes for name, p in model.named_parameters()}
    return f"{sum(size for name, size in sizes.items() if part in name) / sum(sizes.values()):.0%}"


def test_dense_experts(device, tmp_path):
    model = quantized("mixtral", tmp_path, device)
    finding = named_by_both(model, "dense-experts", warns=True)
    assert share(model, ".experts.") in finding.message and "safeq.load" in finding.fix
    assert "model.layers.*.mlp.experts.gate_up_proj" in finding.where


def test_4bit_experts_are_validated_patched_and_released(tmp_path):
    experts.dense_model().save_pretrained(tmp_path)
    model = experts.load(tmp_path)
    expected, name = experts.logits(model), "model.layers.1.mlp.experts.down_proj"
    assert re.search(
        "the experts, which have no adapter\n.*\n  Weight: NF4", str(safeq.patch(model))
    )
    assert not findings(safeq.patch(model))

    safeq.unpatch(model)
    assert re.search(
        "2 layers: not patched.*\n.*\n  Weight: 4-bit experts", str(safeq.check(model))
    )
    model.save_pretrained(tmp_path / "stock")
    assert not findings(safeq.patch(model)) and torch.equal(experts.logits(model), expected)

    adapted = experts.with_adapter(model)
    assert not findings(safeq.check(adapted, token_batch()))
    dict(safeq.experts.stacks(model)).popitem()[1].weight.quant_state.state2 = None
    assert findings(safeq.check(model))["missing-state"].where.replace(".base_layer", "") == name


def test_other_large_dense_weights(device, tmp_path):
    model = quantized("llama", tmp_path, device, skip=["lm_head", "down_proj"])
    finding = named_by_both(model, "dense-weights", warns=False)
    assert share(model, "down_proj") in finding.message


@pytest.mark.parametrize("channels", [8, 64])
def test_convolutions_are_named_only_if_they_dominate(channels, device):
    stem = torch.nn.Conv1d(channels, channels, 8, device=device)
    report = safeq.patch(torch.nn.Sequential(stem, quantized_layer("nf4", device)))
    assert ["convolutions" in f.fix for f in report.findings] == [True] * (channels == 64)


def test_a_model_wrapped_twice(device, tmp_path):
    with_lora(tiny_llama("nf4", device)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="missing adapter keys"):
        model = peft.PeftModel.from_pretrained(with_lora(tiny_llama("nf4", device)), tmp_path)
    assert named_by_both(model, "wrapped-twice", warns=True).severity == "error"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", ["1.self_attn.v_proj.lora_B", "lm_head.modules_to_save"])
def test_an_adapter_that_is_not_finite(part, value, device):
    model = with_lora(tiny_llama("nf4", device), modules_to_save=["lm_head"])
    next(p for name, p in model.named_parameters() if part in name).data[0, 0] = value
    assert part in named_by_both(model, "non-finite-adapter", warns=True).where


def test_an_adapter_frozen_by_a_later_step(device):
    model = peft.prepare_model_for_kbit_training(with_lora(tiny_llama("nf4", device)))
    assert "set_adapter" in named_by_both(model, "frozen-adapter", warns=False).fix
    assert not safeq.check(model).ok
    model.set_adapter("default")
    assert not findings(safeq.check(model, token_batch()))


def test_adapters_that_are_frozen_on_purpose(device, tmp_path):
    model = with_lora(tiny_llama("nf4", device))
    model.add_adapter("inactive", peft.LoraConfig())
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= "lora_A" not in name  # LoRA-FA
    assert not findings(report := safeq.patch(model))
    with model.disable_adapter():
        assert not findings(report)
    model.save_pretrained(tmp_path)
    assert not findings(safeq.patch(peft.PeftModel.from_pretrained(tiny_llama(), tmp_path)))


def test_float16_trainable_parameters(device):
    model = tiny_llama("nf4", device, dtype=torch.float16)
    assert not findings(safeq.patch(model))
    model = with_lora(model, modules_to_save=["lm_head"])
    trainable = [p for p in model.parameters() if p.requires_grad]
    trainable[-1].data = trainable[-1].data.half()
    assert "lm_head" in named_by_both(model, "float16-trainable", warns=False).where
    for p in trainable:
        p.data = p.data.float()
    assert not findings(safeq.check(model))


@pytest.mark.parametrize("gain", [1, 1e4])
def test_activations_that_would_overflow_float16(gain, device):
    model, batch = with_lora(tiny_llama("nf4", device, dtype=torch.float32)), token_batch(device)
    model.get_base_model().model.layers[1].post_attention_layernorm.weight.data *= gain
    safeq.patch(model)
    places = [finding.where for finding in findings(safeq.check(model, batch)).values()]
    with torch.autocast(device.type, torch.float16):
        overflows = not model(**batch).loss.isfinite()
    assert overflows == (gain > 1)
    assert places == ["base_model.model.model.layers.1.mlp.down_proj"] * overflows


@pytest.mark.parametrize(
    "config",
    [
        peft.OFTConfig(target_modules=["q_proj"], oft_block_size=16),
        peft.BOFTConfig(target_modules=["q_proj"], boft_block_size=16),
        peft.VeraConfig(target_modules=["q_proj"]),
        peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
        peft.LoraConfig(use_dora=True, modules_to_save=["lm_head"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: type(config).__name__,
)
def test_sound_methods_are_not_accused(config, device):
    model = peft.get_peft_model(tiny_llama("nf4", device, dtype=torch.float32), config)
    assert not findings(safeq.check(model, token_batch()))
    assert not findings(safeq.patch(model))
    assert not findings(safeq.check(model, token_batch()))


def test_a_diffusion_model_needs_no_labels(device):
    diffusers = pytest.importorskip("diffusers")
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
    model = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)
    model = with_lora(model.to(device), target_modules=["to_q"])
    batch = dict(sample=torch.randn(1, 3, 8, 8), timestep=torch.tensor([3]))
    assert set(findings(safeq.check(model, batch))) == {"not-quantized"}
    model.get_base_model().conv_out.register_forward_hook(lambda m, i, y: y.detach())
    assert "no-gradient" in findings(safeq.check(model, batch))


def test_the_checkpointing_remedy_is_not_deprecated(device):
    model = tiny_llama("nf4", device)
    model.model.gradient_checkpointing = True
    fix = findings(safeq.check(model))["checkpointing-not-enabled"].fix
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        getattr(model, re.search(r"model\.(\w+)\(\)", fix)[1])()
    assert not findings(safeq.check(model))


def test_a_report_follows_the_model(device):
    report = safeq.patch(base := tiny_llama("nf4", device))
    assert "14 layers: safeq runs the weight, which has no adapter" in str(report)
    model = with_lora(base)
    assert "4 layers: safeq runs the weight with its adapter fused" in str(report) and not findings(
        report
    )
    snapshot = copy.deepcopy(report)
    model.requires_grad_(False)
    assert "frozen-adapter" in findings(report) and not findings(snapshot)
    safeq.unpatch(model)
    assert list(report.routes) == ["not patched, so stock bitsandbytes runs them"]


@pytest.mark.parametrize("graphs", [False, True])
def test_a_report_does_not_keep_the_model_alive(graphs, device):
    model = with_lora(tiny_llama("nf4", device))
    reports = safeq.patch(model, graphs=graphs), safeq.check(model, token_batch())
    modules = [weakref.ref(module) for module in model.modules()]
    del model
    gc.collect()
    assert not any(module() for module in modules)
    assert "adapter fused" in str(reports[0]) and "no longer exists" in str(reports[0])
