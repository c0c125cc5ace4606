"""Heads, trained copies and unusual architectures, from loading to the saved files."""

import copy
import json

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from transformers.quantizers.base import SequentialLlama4TextExperts

import safeq
from safeq.checkpoints import check_checkpoint
from tests.builders import quantization_config, relative_error, token_batch
from tests.checkpoints.saved import edit_json, errors
from tests.experts.architectures import architectures, tiny_model
from tests.experts.models import (
    SIZES,
    decoded,
    dense_model,
    load,
    logits,
    packed_names,
    randomized,
    with_adapter,
)
from tests.experts.test_models import multimodal

CAUSAL, CLASSIFIER = hf.AutoModelForCausalLM, hf.AutoModelForSequenceClassification
ENCODER = dict(vocab_size=128, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def stock_load(folder, kind=None, skip=None, cls=CAUSAL, **options):
    """Loaded by transformers, and then patched if it is quantized."""
    if kind is not None:
        options["quantization_config"] = quantization_config(kind, torch.float32)
        options["quantization_config"].llm_int8_skip_modules = skip
    model = cls.from_pretrained(folder, device_map="cpu", dtype=torch.float32, **options)
    if getattr(model, "is_quantized", False):
        safeq.patch(model)
    return model


def trained(model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def classifier(kind):
    config = hf.AutoConfig.for_model(kind, **ENCODER, num_labels=3)
    return randomized(CLASSIFIER.from_config(config))


@pytest.mark.parametrize("kind", ["distilbert", "roberta"])
def test_load_leaves_a_trained_head_dense(kind, tmp_path):
    dense = classifier(kind)
    model = load(saved(dense, tmp_path / "dense"), model_class=CLASSIFIER)
    assert packed_names(model) and not any("classifier" in name for name in packed_names(model))
    assert relative_error(logits(model), logits(decoded(dense, model))) < 1e-5
    again = stock_load(saved(model, tmp_path / "packed"), cls=CLASSIFIER)
    assert torch.equal(logits(again), logits(model))


def test_a_saved_skip_list_matches_no_quantized_layer(tmp_path, monkeypatch):
    monkeypatch.setattr("safeq.loading.quantizer.HEADS", ())
    model = load(saved(classifier("distilbert"), tmp_path / "dense"), model_class=CLASSIFIER)
    assert packed_names(model)[-1] == "pre_classifier.weight"  # which ends in "classifier"
    again = stock_load(saved(model, tmp_path / "packed"), cls=CLASSIFIER)
    assert packed_names(again) == packed_names(model)


@pytest.mark.parametrize("kind", ["nf4_nested", "nf4_bf16store", "int8"])
def test_modules_to_save_trains_a_quantized_layer(kind, tmp_path):
    folder = saved(dense_model("llama"), tmp_path / "base")
    base = stock_load(folder, kind, skip=["o_proj"])
    before = logits(base)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "mlp"])
    model = peft.get_peft_model(base, config)
    assert relative_error(logits(model), before) < 1e-5

    model(**token_batch()).loss.backward()
    assert base.lm_head.modules_to_save["default"].weight.grad.any()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5).step()
    expected = logits(model)
    with model.disable_adapter():
        assert torch.equal(logits(model), before)
    adapter = saved(model, tmp_path / "adapter")
    assert check_checkpoint(adapter).findings == []
    model.load_adapter(adapter, "second")
    model.set_adapter("second")
    assert torch.equal(logits(model), expected)
    merged = stock_load(saved(safeq.merge(model), tmp_path / "merged"))
    assert relative_error(logits(merged), expected) < 1e-5


def test_modules_to_save_refuses_quantized_experts(tmp_path):
    model = load(saved(dense_model(), tmp_path))
    with pytest.raises(TypeError, match="llm_int8_skip_modules"):
        trained(model, target_modules=["q_proj"], modules_to_save=["experts"])


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_head_of_another_size_is_no_reason_to_doubt_the_checkpoint(kind, tmp_path):
    options = dict(cls=CLASSIFIER, num_labels=5, ignore_mismatched_sizes=True)
    with pytest.raises(safeq.QuantStateError, match="other labels") as caught:
        stock_load(saved(classifier("distilbert"), tmp_path), kind, **options)
    assert "sound checkpoint" not in caught.value.remedy


@pytest.mark.parametrize(
    "options",
    [dict(trainable_token_indices=[5, 130]), dict(modules_to_save=["embed_tokens", "lm_head"])],
    ids=["tokens", "copies"],
)
def test_new_tokens_on_a_tied_head_that_the_skip_list_missed(options, tmp_path):
    folder = saved(dense_model("llama", tie_word_embeddings=True), tmp_path / "base")
    base = stock_load(folder, "int8", skip=["down_proj"])
    base.resize_token_embeddings(140, mean_resizing=False)
    model = trained(base, target_modules=["q_proj"], **options)
    expected = logits(model)
    assert check_checkpoint(saved(model, tmp_path / "adapter")).ok
    twin = copy.deepcopy(model)
    twin.merge_adapter()
    assert relative_error(logits(twin), expected) < 1e-5
    merged = stock_load(saved(safeq.merge(model), tmp_path / "merged"))
    assert relative_error(logits(merged), expected) < 1e-5


def test_an_adapter_on_the_language_model_of_a_multimodal_checkpoint_is_sound(tmp_path):
    model = load(saved(multimodal("qwen3_5_moe"), tmp_path / "base"))
    adapter = saved(trained(model, target_modules=["q_proj", "out_proj"]), tmp_path / "adapter")
    assert check_checkpoint(adapter).findings == []


def test_an_adapter_that_its_dense_parent_bypasses_is_named_and_not_merged(tmp_path):
    sizes = dict(intermediate_size=64, image_size=16, patch_size=8)
    siglip = hf.SiglipVisionModel(hf.SiglipVisionConfig(**ENCODER, **sizes))
    base = load(saved(siglip, tmp_path), model_class=hf.SiglipVisionModel)
    model = trained(base, target_modules=["out_proj"])
    (finding,) = (f for f in safeq.check(model).findings if f.code == "adapter-bypassed")
    assert finding.where.endswith("head.attention.out_proj") and finding.severity == "warning"
    with pytest.raises(ValueError, match=r"head\.attention\.out_proj"):
        safeq.merge(model)

    model.get_submodule(finding.where).lora_B[
        "default"
    ].weight.data.zero_()  # as training leaves it
    pixels = torch.randn(1, 3, 16, 16)
    expected = model(pixels).pooler_output
    assert relative_error(safeq.merge(model)(pixels).pooler_output, expected) < 1e-5


def test_llama_4_with_a_quantized_layer_for_each_expert(tmp_path):
    folder = saved(dense_model("llama4_text", intermediate_size_mlp=64), tmp_path / "dense")
    model = stock_load(folder, "nf4")
    stacked = check_checkpoint(saved(model, tmp_path / "stacked"))
    assert "missing-tensor" in {code for code, _ in errors(stacked)}

    for block in model.model.layers:
        block.feed_forward.experts = SequentialLlama4TextExperts(model.config)
        for name, old in list(block.feed_forward.experts.named_modules()):
            if type(old) is nn.Linear:
                new = bnb.nn.Linear4bit(old.in_features, old.out_features, False, quant_type="nf4")
                block.feed_forward.experts.set_submodule(name, new.to("cpu"))
    split = saved(model, tmp_path / "split")
    assert check_checkpoint(split).findings == []
    ours = safeq.load(split, device_map="cpu")
    assert torch.equal(logits(ours), logits(stock_load(split)))
    with pytest.raises(TypeError, match="splits these experts"):
        safeq.merge(ours)


def test_load_refuses_to_return_a_wholly_dense_model(tmp_path):
    falcon = CAUSAL.from_config(hf.AutoConfig.for_model("falcon", **ENCODER))
    with pytest.raises(ValueError, match="FalconLinear"):
        safeq.load(saved(falcon, tmp_path))


def test_load_quantizes_dense_weights_beside_a_leftover_config(tmp_path):
    expected = logits(load(saved(dense_model(), tmp_path)))
    settings = quantization_config("nf4_nested", torch.float32).to_dict()
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))
    assert torch.equal(logits(safeq.load(tmp_path, device_map="cpu")), expected)


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("generation_config.json", dict(cache_implementation="unknown"), "load-failed"),
        ("adapter_config.json", dict(peft_type="LORA"), "missing-file"),
        ("config.json", dict(SIZES, model_type="llama"), "unused-tensor"),  # without Qwen2's biases
    ],
)
def test_check_reads_the_settings_beside_the_weights(name, content, code, tmp_path):
    assert check_checkpoint(saved(dense_model("qwen2"), tmp_path)).ok
    (tmp_path / name).write_text(json.dumps(content))
    assert {found for found, _ in errors(check_checkpoint(tmp_path))} == {code}


@pytest.mark.parametrize(("up", "down"), [(1, 1), (1, 1e7), (2e3, 1e-4)])
def test_check_names_experts_that_would_overflow_float16(up, down, tmp_path):
    dense = dense_model()
    dense.model.layers[1].mlp.experts.gate_up_proj.data *= up
    dense.model.layers[1].mlp.experts.down_proj.data *= down
    model = with_adapter(load(saved(dense, tmp_path)))
    places = [f.where for f in safeq.check(model, token_batch()).findings]
    with torch.autocast("cpu", torch.float16):  # on some CPUs, safeq would multiply in float32
        overflows = not dense(**token_batch()).loss.isfinite()
    assert overflows == (up * down != 1) == len(places)
    assert all("layers.1.mlp.experts" in place for place in places)


@pytest.mark.skipif("ergo" not in architectures(), reason="no experts with a norm of their own")
def test_the_norms_of_quantized_experts_are_not_taken_for_dense_experts(tmp_path):
    assert safeq.check(load(saved(tiny_model("ergo"), tmp_path))).findings == []


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_parent_that_casts_to_any_dtype_but_int8(kind, tmp_path):
    sizes = dict(vocab_size=128, d_model=64, d_ff=64, d_kv=32, num_layers=1, num_heads=2)
    config = hf.LongT5Config(decoder_start_token_id=0, **sizes)
    dense, batch = hf.LongT5ForConditionalGeneration(config).eval(), token_batch()
    folder, cls = saved(dense, tmp_path), type(dense)
    ours, stock = load(folder, kind, model_class=cls), stock_load(folder, kind, cls=cls)
    for model in ours, stock:
        assert relative_error(model(**batch).loss, dense(**batch).loss) < 0.05
    narrowing = stock.encoder.block[0].layer[1].DenseReluDense.wo
    assert narrowing.weight.dtype == (torch.int8 if kind == "int8" else torch.float32)


def test_the_folder_of_a_diffusers_adapter_needs_no_config(tmp_path):
    factors = {
        "unet.to_q.lora_A.weight": torch.ones(2, 8),
        "unet.to_q.lora_B.weight": torch.ones(8, 2),
    }
    save_file(factors, tmp_path / "pytorch_lora_weights.safetensors")
    assert check_checkpoint(tmp_path).findings == []
