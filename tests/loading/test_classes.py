"""The class that `safeq.load` builds, and the options that it hands to `patch`."""

import json

import pytest
import transformers as hf

import safeq
from safeq.blocks import options_of
from safeq.errors import CheckpointError
from safeq.loading.settings import default_class
from tests.experts.models import dense_model, load, packed_names

TOKENS = dict(vocab_size=128, pad_token_id=0, bos_token_id=1, eos_token_id=2)
HALVES = dict(d_model=64, decoder_start_token_id=1, **TOKENS)
for half in "encoder", "decoder":
    HALVES |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 64}
ENCODER = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
WITHOUT_A_WHOLE_CAUSAL_MODEL = {
    "T5ForConditionalGeneration": dict(d_model=64, d_ff=64, num_layers=1, num_heads=1, **TOKENS),
    "WhisperForConditionalGeneration": HALVES,
    "BartForSequenceClassification": HALVES,
    "ViTForImageClassification": dict(image_size=8, patch_size=4, **ENCODER),
}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("name", WITHOUT_A_WHOLE_CAUSAL_MODEL)
def test_the_saved_class_is_built_and_takes_every_tensor(name, tmp_path):
    cls = getattr(hf, name)
    cls(cls.config_class(**WITHOUT_A_WHOLE_CAUSAL_MODEL[name])).save_pretrained(tmp_path)
    model, info = load(tmp_path, output_loading_info=True)
    assert type(model) is cls and packed_names(model)
    assert not info["missing_keys"] and not info["unexpected_keys"]


def remote(*names, **auto_map):
    return hf.PreTrainedConfig(architectures=list(names), auto_map=auto_map)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (hf.LlamaConfig(architectures=["LlamaModel"]), "AutoModelForCausalLM"),
        (
            hf.Qwen3_5Config(architectures=["Qwen3_5ForConditionalGeneration"]),
            "AutoModelForCausalLM",
        ),
        (hf.T5Config(architectures=["T5WithLMHeadModel"]), "AutoModelForSeq2SeqLM"),
        (hf.ViTConfig(), "AutoModel"),
        (remote("Mine", AutoModel="a.Mine", AutoModelForCausalLM="a.LM"), "AutoModelForCausalLM"),
        (remote("Mine", AutoModel="a.Bare", AutoModelForMaskedLM="a.Mine"), "AutoModelForMaskedLM"),
    ],
)
def test_the_class_for_other_configs(config, expected):
    assert default_class(config) is getattr(hf, expected)


def test_the_options_of_patch_take_effect(tmp_path, monkeypatch):
    dense_model("llama").save_pretrained(tmp_path)
    reports = []
    patch = safeq.patch
    monkeypatch.setattr("safeq.loading.patch", lambda *a, **k: reports.append(patch(*a, **k)))
    model = load(tmp_path, graphs=True, matmul="int8-backward", memory=0.5)
    assert options_of(model).graphs
    assert "matmul='int8-backward'" in str(reports[0]) and "memory=0." in str(reports[0])
    assert not {"graphs", "matmul", "memory"} & model.config.to_dict().keys()


@pytest.mark.parametrize("option", [{"graphs": "off"}, {"matmul": "int4"}, {"memory": 2}])
def test_a_bad_option_is_refused_before_the_checkpoint_is_opened(option, tmp_path):
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(option))}\b"):
        safeq.load(tmp_path, **option)


@pytest.mark.parametrize("size", [{"num_labels": 10**8}, {"num_hidden_layers": 5000}])
def test_an_absurd_config_is_refused(size, tmp_path):
    dense_model("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, **size)
    with pytest.raises(CheckpointError, match=f"{next(iter(size))} in the config"):
        safeq.load(tmp_path)
