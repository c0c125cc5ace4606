"""`check` passes a model's folder exactly when stock transformers loads and runs it."""

import shutil

import pytest
import torch
import transformers

from safeq import QuantStateError
from safeq.checkpoints import check_checkpoint, convert
from safeq.errors import CheckpointError
from tests.builders import TINY_SIZES, token_batch
from tests.checkpoints.saved import (
    WEIGHTS,
    codes,
    contents,
    dense_model,
    edit_json,
    errors,
    quantized,
    rewrite,
)

UP = "model.layers.1.mlp.up_proj"
VISION = dict(
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    image_size=16,
    patch_size=8,
)
SOUND = {
    "tied": lambda: dense_model(tie_word_embeddings=True),
    "conv1d": lambda: dense_model("gpt2"),
    "renamed head": lambda: dense_model("gpt_neox"),
    "converted experts": lambda: dense_model("mixtral", num_local_experts=12),
    "encoder": lambda: dense_model("bert", "AutoModelForMaskedLM"),
    "classifier": lambda: dense_model("qwen2", "AutoModelForSequenceClassification", num_labels=3),
    "encoder-decoder": lambda: dense_model("t5", "AutoModelForSeq2SeqLM", d_ff=64, d_kv=16),
    "images": lambda: dense_model("vit", "AutoModelForImageClassification", VISION),
    "multimodal": lambda: dense_model(
        "llava",
        "AutoModelForImageTextToText",
        {},
        text_config=TINY_SIZES | {},
        vision_config=VISION | {},
    ),
}


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
@pytest.mark.parametrize("name", SOUND)
def test_nothing_sound_is_accused(name, kind, src):
    quantized(SOUND[name](), kind).save_pretrained(src, max_shard_size="40KB")
    report = check_checkpoint(src)
    assert report.routes and report.findings == []


def test_a_config_that_holds_infinity(src):
    dense = dense_model("mamba2", num_heads=8, head_dim=16, n_groups=1)
    quantized(dense, skip=["out_proj", "lm_head"]).save_pretrained(src)
    assert "Infinity" in (src / "config.json").read_text()
    assert check_checkpoint(src).findings == []


@pytest.fixture(scope="module", params=["nf4_nested", "int8"])
def original(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    dense = dense_model(attention_bias=True)
    dense.save_pretrained(folder / "dense")
    quantized(dense, request.param).save_pretrained(folder / "quantized")
    return folder


@pytest.fixture
def saved(original, src):
    return shutil.copytree(original / "quantized", src)


@torch.no_grad()
def stock_logits(folder):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
        return model.train()(**token_batch()).logits
    except Exception:
        return None


def stock_agrees(folder, original):
    ours, theirs = stock_logits(folder), stock_logits(original / "quantized")
    return ours is not None and torch.equal(ours, theirs)


def setting(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(changes))


def quantization(**changes):
    def change(config):
        config["quantization_config"].update(changes)

    return lambda folder: edit_json(folder / "config.json", change)


def without(part):
    return lambda folder: rewrite(folder, lambda t: [t.pop(key) for key in list(t) if part in key])


def added(key, tensor):
    return lambda folder: rewrite(folder, lambda tensors: tensors.update({key: tensor}))


def renamed(change):
    return lambda folder: rewrite(
        folder, lambda t: t.update({change(k): t.pop(k) for k in list(t)})
    )


def one_dense_layer(folder):
    without(UP)(folder)
    added(f"{UP}.weight", torch.ones(128, 64))(folder)


def encoded(name, encoding):
    return lambda folder: (folder / name).write_text((folder / name).read_text(), encoding)


NORM = "model.norm.weight"
FAULTS = {
    "missing layer": (without(UP), "missing-tensor", f"{UP}.weight"),
    "missing block": (without("layers.1."), "missing-tensor", f"{UP}.weight"),
    "missing head": (without("lm_head"), "missing-tensor", "lm_head.weight"),
    "compiled keys": (renamed("_orig_mod.{}".format), "missing-tensor", NORM),
    "more blocks": (
        setting(num_hidden_layers=3),
        "missing-tensor",
        "model.layers.2.mlp.up_proj.weight",
    ),
    "fewer blocks": (setting(num_hidden_layers=1), "unused-tensor", f"{UP}.weight"),
    "heads": (setting(head_dim=32), "wrong-shape", "model.layers.0.self_attn.o_proj.weight"),
    "short norm": (added(NORM, torch.ones(32)), "wrong-shape", NORM),
    "nan": (added(NORM, torch.full((64,), torch.nan)), "non-finite-weight", NORM),
    "dense layer": (one_dense_layer, "config-mismatch", UP),
    "skip list": (
        quantization(llm_int8_skip_modules=["lm_head", "up_proj"]),
        "config-mismatch",
        UP,
    ),
    "head not skipped": (quantization(llm_int8_skip_modules=["x"]), "config-mismatch", "lm_head"),
    "bad setting": (quantization(llm_int8_threshold="six"), "load-failed", "config.json"),
    "other method": (
        setting(quantization_config={"quant_method": "gptq"}),
        "config-mismatch",
        "config.json",
    ),
    "unknown type": (setting(model_type="llama9"), "load-failed", "config.json"),
    "bad field": (setting(hidden_act="none"), "load-failed", "config.json"),
    "byte order mark": (encoded("config.json", "utf-8-sig"), "bad-json", "config.json"),
    "utf-16": (encoded("config.json", "utf-16"), "bad-json", "config.json"),
    "no config": (lambda f: (f / "config.json").unlink(), "missing-file", "config.json"),
    "other name": (
        lambda f: (f / WEIGHTS).rename(f / "model (1).safetensors"),
        "missing-file",
        WEIGHTS,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_stock_gets_wrong_is_named(name, saved, original):
    damage, code, where = FAULTS[name]
    damage(saved)
    assert (code, where) in errors(check_checkpoint(saved))
    assert not stock_agrees(saved, original)


def test_an_integer_compute_dtype_is_named_where_stock_uses_it(saved, original):
    quantization(bnb_4bit_compute_dtype="uint8")(saved)
    named = ("config-mismatch", "config.json") in errors(check_checkpoint(saved))
    assert named != stock_agrees(saved, original)


HARMLESS = {
    "value head": added("v_head.summary.weight", torch.ones(1, 64)),
    "draft head": added("mtp.layers.0.mlp.up_proj.weight", torch.ones(1, 64)),
    "old buffer": added("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8)),
    "old mask": added("model.layers.0.self_attn.masked_bias", torch.tensor(-torch.inf)),
    "no prefix": renamed(lambda key: key.removeprefix("model.")),
    "old class name": setting(architectures=["LLaMAForCausalLM"]),
    "no class name": setting(architectures=None),
    "windows line ends": lambda f: (f / "config.json").write_text(
        (f / "config.json").read_text(), newline="\r\n"
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_stock_gets_right_passes(name, saved, original):
    HARMLESS[name](saved)
    assert errors(check_checkpoint(saved)) == set() and stock_agrees(saved, original)


def test_a_bias_that_the_config_drops(saved):
    setting(attention_bias=False)(saved)
    assert ("unused-tensor", "model.layers.0.self_attn.q_proj.bias") in errors(
        check_checkpoint(saved)
    )


def test_dense_weights_under_a_quantized_config(saved, original, dst):
    shutil.copy(original / "dense" / WEIGHTS, saved)
    assert errors(check_checkpoint(saved)) == {("config-mismatch", "config.json")}
    assert errors(check_checkpoint(saved / WEIGHTS)) == {("config-mismatch", "config.json")}
    with pytest.raises(QuantStateError, match="no weight is quantized"):
        convert(saved, dst)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", f"{WEIGHTS}.index.json"])
def test_convert_repairs_an_encoding(name, src, dst):
    quantized(dense_model()).save_pretrained(src, max_shard_size="40KB")
    clean = contents(src)
    encoded(name, "utf-8-sig")(src)
    assert errors(check_checkpoint(src)) == {("bad-json", name)}
    assert codes(convert(src, dst)) == {"bad-json"} and contents(dst) == clean


def test_an_index_without_metadata(src, dst):
    quantized(dense_model()).save_pretrained(src, max_shard_size="40KB")
    edit_json(src / f"{WEIGHTS}.index.json", lambda index: index.pop("metadata"))
    assert codes(check_checkpoint(src)) == {"bad-json"} and stock_logits(src) is None
    convert(src, dst)
    assert check_checkpoint(dst).ok and stock_logits(dst) is not None


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_parent_that_multiplies_by_a_packed_weight(kind, src, dst):
    dense = dense_model("mamba", num_hidden_layers=1)
    quantized(dense, kind).save_pretrained(src)
    assert ("weight-read", "backbone.layers.0.mixer.dt_proj") in errors(check_checkpoint(src))
    assert stock_logits(src) is None
    quantized(dense, kind, skip=["dt_proj", "lm_head"]).save_pretrained(dst)
    assert check_checkpoint(dst).ok and stock_logits(dst) is not None


@pytest.mark.parametrize("model_type", ["llama", "own"])
def test_code_in_the_folder_is_not_run(model_type, saved):
    (saved / "own.py").write_text(f"open({str(saved / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    setting(model_type=model_type, architectures=["Model"], auto_map=own)(saved)
    report = check_checkpoint(saved)
    assert report.ok and codes(report) == {"not-compared"} and not (saved / "ran").exists()


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("num_hidden_layers", 4000, "hold 2 layers"),
        ("num_labels", 10**8, "limit"),
        ("vision_config", {"depth": 10**9}, "depth"),
    ],
)
def test_an_endless_config_is_refused(name, size, cause, saved):
    setting(**{name: size})(saved)
    with pytest.raises(CheckpointError, match=cause):
        check_checkpoint(saved)


def test_draft_layers_after_the_models_own_are_harmless(saved):
    setting(num_hidden_layers=1, num_nextn_predict_layers=1)(saved)
    assert check_checkpoint(saved).ok
