"""What `safeq.load` quantizes, what it leaves, and what it refuses."""

import copy
import json

import bitsandbytes as bnb
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.accelerate import compute_module_sizes

import safeq
from safeq.loading import keys as contents
from safeq.weights import current_weight, quantize_nearest
from tests.builders import FORMATS, load_llama, quantization_config, relative_error
from tests.experts.models import (
    EXPERTS,
    decoded,
    dense_model,
    first_experts,
    load,
    logits,
    packed_names,
    with_adapter,
)


class WeightsReached(Exception):
    pass


@pytest.fixture
def no_reading(monkeypatch):
    """Stop `from_pretrained` where it would read the first weight."""

    def stop(model, state_dict, files, load_config):
        raise WeightsReached(model, load_config)

    monkeypatch.setattr(transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(stop))


@pytest.mark.parametrize("kind", [kind for kind in FORMATS if "int8" not in kind])
def test_every_4_bit_format_gives_the_rounded_model(kind, dense, folder):
    model, form = load(folder, kind), FORMATS[kind]
    oracle = decoded(
        dense, model, quant_type=form["quant_type"], double=form["compress_statistics"]
    )
    assert first_experts(model).down_proj.dtype == form.get("quant_storage", torch.uint8)
    assert relative_error(logits(model), logits(oracle)) < 1e-5


def test_a_large_stack_is_quantized_in_pieces_to_the_same_bits():
    values = torch.randn(3, 1030, 1024)
    data, state = bnb.functional.quantize_4bit(values, quant_type="nf4", compress_statistics=True)
    weight = quantize_nearest(values, values.shape, "nf4", True, values.dtype)
    assert torch.equal(weight.data, data.flatten())
    assert torch.equal(weight.scales, state.absmax)


def test_the_default_is_nf4_with_double_quantization_in_16_bits(folder):
    model = safeq.load(folder, device_map="cpu")
    form = current_weight(first_experts(model).stacks()[0]).format
    assert (form.kind, form.nested_blocksize, form.dtype) == ("nf4", 256, torch.bfloat16)
    assert model.dtype == first_experts(model).compute_dtype == torch.bfloat16
    assert isinstance(model.model.layers[0].self_attn.q_proj, safeq.nn.Linear4bit)
    assert model.is_loaded_in_4bit
    assert model.quantization_method == model.config.quantization_config.quant_method
    assert model.quantization_method == "bitsandbytes"


def test_a_gpu_without_bfloat16_gets_float16(folder, no_reading, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    with pytest.raises(WeightsReached) as stop:
        safeq.load(folder, device_map={"": 0})
    model, config = stop.value.args
    assert config.dtype == model.model.layers[0].self_attn.q_proj.compute_dtype == torch.float16


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_model_without_experts_is_the_stock_one_and_saves_like_it(kind, checkpoints, tmp_path):
    folder = checkpoints("llama")[1]
    model = load(folder, kind)
    stock = load_llama(folder, quantization_config=quantization_config(kind, torch.float32))
    model.save_pretrained(tmp_path)
    expected = stock.state_dict()
    for other in (model, load_llama(tmp_path), safeq.load(tmp_path, device_map="cpu")):
        found = other.state_dict()
        assert found.keys() == expected.keys()
        assert all(torch.equal(found[key], expected[key]) for key in expected)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_tied_head_stays_dense_whatever_the_skip_list(kind, tmp_path):
    dense = dense_model("llama", tie_word_embeddings=True)
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", kind, skip=["down_proj"])
    assert type(model.lm_head) is type(model.model.layers[0].mlp.down_proj) is nn.Linear
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, dense.lm_head.weight)

    model.save_pretrained(tmp_path / "packed")
    stock = load_llama(tmp_path / "packed")
    safeq.patch(stock)
    assert torch.equal(logits(stock), logits(model))


@pytest.mark.parametrize("saved_packed", [False, True])
def test_new_layers_stay_dense_and_trainable(saved_packed, tmp_path):
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.RobertaConfig(vocab_size=128, **sizes)
    transformers.RobertaModel(config).save_pretrained(tmp_path)
    if saved_packed:
        load(tmp_path, model_class=transformers.AutoModel).save_pretrained(tmp_path / "packed")
    model = load(
        tmp_path / "packed" if saved_packed else tmp_path,
        skip=[],
        model_class=transformers.AutoModelForSequenceClassification,
        num_labels=5,
    )
    assert isinstance(model.roberta.encoder.layer[0].output.dense, safeq.nn.Linear4bit)
    for layer in (model.classifier.dense, model.classifier.out_proj):
        assert type(layer) is nn.Linear
        assert layer.weight.requires_grad
        assert 0.01 < layer.weight.std() < 0.03
    assert logits(model).shape == (2, 5)


def test_skipped_experts_stay_dense_through_saving(dense, folder, tmp_path):
    model = load(folder, skip=["model.layers.0.mlp"])
    assert [name.split(".")[2] for name, _ in safeq.experts.stacks(model)] == ["1", "1"]
    oracle = decoded(dense, model)
    model.save_pretrained(tmp_path)
    again = safeq.load(tmp_path, device_map="cpu")
    assert packed_names(again) == packed_names(model)
    assert relative_error(logits(again), logits(oracle)) < 1e-5


def test_a_skip_list_and_a_dtype_apply_to_a_quantized_checkpoint(folder, tmp_path):
    model = load(folder)
    model.save_pretrained(tmp_path)
    again = load(tmp_path, skip=["q_proj", "layers.0.mlp.experts"])
    assert len(packed_names(again)) == len(packed_names(model)) - 4
    assert relative_error(logits(again), logits(model)) < 1e-5
    narrow = safeq.load(tmp_path, device_map="cpu", dtype=torch.bfloat16)
    assert {p.dtype for p in narrow.parameters()} == {torch.uint8, torch.bfloat16}
    assert torch.equal(
        first_experts(narrow).down_proj.quant_state.state2.absmax,
        first_experts(model).down_proj.quant_state.state2.absmax,
    )


def test_other_arguments_reach_from_pretrained(dense, folder, tmp_path):
    dense.save_pretrained(tmp_path / "inner", max_shard_size="200KB")
    model, info = load(
        tmp_path,
        subfolder="inner",
        model_class=type(dense),
        attn_implementation="eager",
        output_router_logits=True,
        output_loading_info=True,
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert model.config._attn_implementation == "eager"
    assert model.config.output_router_logits
    assert relative_error(logits(model), logits(load(folder))) < 1e-5


def test_a_given_config_is_left_as_it_is(folder, tmp_path):
    load(folder).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    before = copy.deepcopy(config.to_dict())
    safeq.load(tmp_path, config=config, device_map="cpu")
    assert config.to_dict() == before


def test_loading_builds_no_dense_stack(folder):
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                self.numel = max(self.numel, result.numel() * result.is_floating_point())
            return result

    with Largest() as largest:
        load(folder)
    assert 96 * 64 <= largest.numel < EXPERTS * 96 * 64


QWEN3_30B = dict(
    hidden_size=2048,
    moe_intermediate_size=768,
    num_hidden_layers=48,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_local_experts=128,
    vocab_size=151936,
)


def test_qwen3_30b_a3b_is_sized_by_its_packed_bytes(folder, no_reading, monkeypatch):
    config = transformers.Qwen3MoeConfig(**QWEN3_30B)
    with torch.device("meta"):
        headers = AutoModelForCausalLM.from_config(config).state_dict()
    assert sum(tensor.numel() for tensor in headers.values()) > 30e9
    monkeypatch.setattr(contents, "load_state_dict", lambda *args, **kwargs: headers)
    with pytest.raises(WeightsReached) as stop:
        safeq.load(folder, config=config, device_map="auto", max_memory={"cpu": "20GB"})
    model, load_config = stop.value.args
    assert load_config.device_map == {"": "cpu"}
    assert 16.65e9 < compute_module_sizes(model, load_config.hf_quantizer)[0][""] < 16.75e9


def four_bit(**fields):
    return dict(quantization_config=BitsAndBytesConfig(load_in_4bit=True, **fields))


REFUSALS = {
    "no int8 format": dict(quantization_config=BitsAndBytesConfig(load_in_8bit=True)),
    "neither load_in_4bit": dict(quantization_config=BitsAndBytesConfig()),
    "asks for mxfp4": dict(quantization_config=transformers.Mxfp4Config()),
    "bnb_4bit_quant_type is int4": four_bit(bnb_4bit_quant_type="int4"),
    "bnb_4bit_compute_dtype is": four_bit(bnb_4bit_compute_dtype=torch.float64),
    "bnb_4bit_quant_storage is": four_bit(bnb_4bit_quant_storage=torch.float64),
    "dtype is torch.float64": dict(dtype="float64"),
    "load_in_4bit": dict(load_in_4bit=True),
    "tp_plan": dict(tp_plan="auto"),
    "experts_implementation": dict(experts_implementation="batched_mm"),
    "not whole blocks of 64": dict(hidden_size=68, moe_intermediate_size=97),
    "dispatched on the CPU or the disk": dict(device_map="auto", max_memory={"cpu": "300KB"}),
    "offloading discards": dict(device_map="auto", max_memory={"cpu": "300KB"})
    | four_bit(llm_int8_enable_fp32_cpu_offload=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_setting_is_refused_before_any_weight_is_read(message, folder, no_reading):
    with pytest.raises(ValueError, match=message):
        safeq.load(folder, **REFUSALS[message])


def test_checkpoints_that_cannot_be_honoured_are_refused(folder, tmp_path, request):
    model = load(folder)
    model.save_pretrained(tmp_path / "packed")
    with_adapter(model).save_pretrained(tmp_path / "adapter")
    request.getfixturevalue("no_reading")
    with pytest.raises(ValueError, match="quant_type=fp4, but the checkpoint is quantized already"):
        load(tmp_path / "packed", "fp4_nested")
    with pytest.raises(ValueError, match="holds an adapter"):
        safeq.load(tmp_path / "adapter")

    file = tmp_path / "packed" / "config.json"
    other = json.loads(file.read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    file.write_text(json.dumps(other))
    with pytest.raises(ValueError, match="checkpoint is quantized with gptq"):
        safeq.load(tmp_path / "packed")


def test_experts_with_a_forward_of_their_own_are_refused(dense, folder, no_reading, monkeypatch):
    stock = type(dense.model.layers[0].mlp.experts)
    monkeypatch.setattr(stock, "forward", lambda self, x, index, weights: x)
    with pytest.raises(ValueError, match=r"experts, a Qwen3MoeExperts: its class has a forward"):
        safeq.load(folder)


def test_blocks_that_a_device_map_offloads_stay_dense(dense, folder, tmp_path):
    parts = ["lm_head", *(f"model.{p}" for p in ("embed_tokens", "layers.0", "norm", "rotary_emb"))]
    config = quantization_config("nf4_nested", torch.float32)
    config.llm_int8_enable_fp32_cpu_offload = True
    model = safeq.load(
        folder,
        quantization_config=config,
        device_map=dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"},
        offload_folder=tmp_path,
    )
    assert {name.split(".")[2] for name in packed_names(model)} == {"0"}
    assert relative_error(logits(model), logits(decoded(dense, model))) < 1e-5
