"""`safeq.load` on other kinds of model: whole multimodal ones, and those without experts."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import safeq
from safeq.errors import CheckpointError
from tests.builders import relative_error, token_batch
from tests.experts.architectures import tiny_model
from tests.experts.models import SIZES, decoded, load, logits, packed_names, randomized, rounded

VISION = dict(depth=1, hidden_size=64, intermediate_size=64, num_heads=2)
MULTIMODAL = {
    "qwen3_vl_moe": VISION | dict(out_hidden_size=64, deepstack_visual_indexes=[0]),
    "qwen3_5_moe": VISION | dict(out_hidden_size=64),
    "ernie4_5_vl_moe": VISION,  # one list of saved experts becomes two stacks
}


def multimodal(name):
    text = tiny_model(name).config.to_dict()
    config = AutoConfig.for_model(name, text_config=text, vision_config=MULTIMODAL[name])
    return randomized(AutoModelForImageTextToText.from_config(config))


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_model_loads_and_saves(name, tmp_path):
    dense = multimodal(name)
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", model_class=AutoModelForImageTextToText)
    assert any(safeq.experts.stacks(model))
    assert relative_error(logits(model), logits(decoded(dense, model))) < 1e-5
    model.save_pretrained(tmp_path / "packed")
    again = safeq.load(tmp_path / "packed", model_class=type(dense), device_map="cpu")
    assert packed_names(again) == packed_names(model)
    assert torch.equal(logits(again), logits(model))


def test_the_text_model_of_a_quantized_multimodal_checkpoint_loads_alone(tmp_path):
    multimodal("qwen3_5_moe").save_pretrained(tmp_path / "dense")
    whole = load(tmp_path / "dense", model_class=AutoModelForImageTextToText)
    whole.save_pretrained(tmp_path / "packed")
    for text in (load(tmp_path / "dense"), safeq.load(tmp_path / "packed", device_map="cpu")):
        assert type(text).__name__.endswith("ForCausalLM")
        assert relative_error(logits(text), logits(whole)) < 1e-5


def test_gpt2s_transposed_layers_load_and_decode(tmp_path):
    config = transformers.GPT2Config(vocab_size=128, n_embd=64, n_layer=1, n_head=2)
    dense = randomized(transformers.GPT2LMHeadModel(config))
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense")
    assert len(packed_names(model)) == 4
    for name in packed_names(model):
        dense.get_parameter(name).data = rounded(dense.get_parameter(name).T).T
    model.save_pretrained(tmp_path / "packed")
    for each in (model, load(tmp_path / "packed", skip=["c_fc"])):
        assert relative_error(logits(each), logits(dense)) < 1e-5


def test_a_weight_that_a_parent_reads_stays_dense(tmp_path):
    config = transformers.MambaConfig(vocab_size=128, hidden_size=64, num_hidden_layers=1)
    dense = randomized(AutoModelForCausalLM.from_config(config))
    dense.save_pretrained(tmp_path)
    model = load(tmp_path, skip=[])
    assert type(model.backbone.layers[0].mixer.dt_proj) is nn.Linear
    assert relative_error(logits(model), logits(decoded(dense, model))) < 1e-5


def test_modules_kept_in_float32_stay_so_in_a_quantized_checkpoint(tmp_path):
    sizes = dict(vocab_size=128, d_model=64, d_ff=64, d_kv=32, num_layers=1, num_heads=2)
    config = transformers.T5Config(decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "dense")
    options = dict(model_class=transformers.AutoModelForSeq2SeqLM, dtype=torch.float16)
    model = safeq.load(tmp_path / "dense", device_map="cpu", **options)
    model.save_pretrained(tmp_path / "packed")
    again = safeq.load(tmp_path / "packed", device_map="cpu", **options)
    assert again.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert again.shared.weight.dtype == torch.float16
    assert again(**token_batch()).loss == model(**token_batch()).loss


def test_stacks_that_one_converter_makes_are_quantized_dense_and_refused_packed(tmp_path):
    multimodal("ernie4_5_vl_moe").save_pretrained(tmp_path / "dense")
    options = dict(model_class=AutoModelForImageTextToText)
    load(tmp_path / "dense", skip=["experts"], **options).save_pretrained(tmp_path / "packed")
    config = AutoConfig.from_pretrained(tmp_path / "packed")
    config.quantization_config["llm_int8_skip_modules"] = None
    model = safeq.load(tmp_path / "packed", config=config, device_map="cpu", **options)
    assert torch.equal(logits(model), logits(load(tmp_path / "dense", **options)))

    tensors = load_file(tmp_path / "packed" / "model.safetensors")
    key = next(key for key in tensors if ".experts.0." in key)
    tensors[key] = tensors[key].to(torch.uint8)
    save_file(tensors, tmp_path / "dense" / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match="would have to rearrange"):
        safeq.load(tmp_path / "dense", **options)


OFF_THE_INTERFACE = {
    "llama4_text": dict(intermediate_size_mlp=64),
    "jetmoe": dict(kv_channels=32, num_attention_heads=4),
}


@pytest.mark.parametrize("kind", OFF_THE_INTERFACE)
def test_experts_off_the_interface_stay_dense_with_a_warning(kind, tmp_path):
    config = AutoConfig.for_model(kind, **SIZES | OFF_THE_INTERFACE[kind])
    dense = randomized(AutoModelForCausalLM.from_config(config))
    dense.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="experts are not quantized"):
        model = load(tmp_path)
    assert relative_error(logits(model), logits(decoded(dense, model))) < 1e-5
