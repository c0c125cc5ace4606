"""`check` on the folders that peft and transformers write for an adapter."""

import shutil

import peft
import pytest
import torch
import transformers

from safeq.checkpoints import check_checkpoint, convert
from safeq.cli import main
from tests.builders import with_lora
from tests.checkpoints.saved import (
    codes,
    contents,
    dense_model,
    edit_json,
    errors,
    multimodal,
    rewrite,
)

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q = "base_model.model.model.layers.1.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    dense_model(tie_word_embeddings=True).save_pretrained(folder)
    return folder


def load(base, auto="AutoModelForCausalLM", **options):
    return getattr(transformers, auto).from_pretrained(base, **options)


def save(model, folder):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_()
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        dict(task_type="CAUSAL_LM", target_modules="all-linear"),
        dict(use_dora=True, rank_pattern={"layers.1.self_attn.q_proj": 2}),
        dict(target_modules=r".*\.(up|down)_proj", lora_bias=True, modules_to_save=["norm"]),
        dict(target_modules=["q_proj"], layers_to_transform=[1], init_lora_weights="pissa"),
        dict(target_modules=["embed_tokens", "lm_head"]),
        dict(target_modules=["embed_tokens"], ensure_weight_tying=True),
        dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        dict(trainable_token_indices=[3, 5]),
        dict(layer_replication=[[0, 2], [1, 2]]),
    ],
    ids=lambda options: ",".join(options),
)
def test_sound_adapters_pass(options, base, src):
    assert check_checkpoint(save(with_lora(load(base), **options), src)).findings == []


@pytest.mark.parametrize("target", ["parameters", "modules"])
def test_adapters_on_experts(target, src, tmp_path):
    dense_model("qwen3_moe", num_experts=3, moe_intermediate_size=48).save_pretrained(
        tmp_path / "b"
    )
    options = dict(target_modules=[], target_parameters=["gate_up_proj", "experts.down_proj"])
    options = options if target == "parameters" else dict(target_modules="all-linear")
    assert check_checkpoint(save(with_lora(load(tmp_path / "b"), **options), src)).findings == []
    edit_json(
        tmp_path / "b" / "config.json", lambda c: c.update(num_experts=4, num_local_experts=4)
    )
    assert {code for code, _ in errors(check_checkpoint(src))} == {"wrong-shape"}


def test_adapters_of_other_origins_pass(base, tmp_path):
    model = load(base)
    model.add_adapter(peft.LoraConfig())
    assert check_checkpoint(save(model, tmp_path / "transformers")).findings == []
    model = with_lora(load(base, "AutoModel"), task_type="FEATURE_EXTRACTION")
    assert check_checkpoint(save(model, tmp_path / "bare")).findings == []
    model = peft.get_peft_model(load(base), peft.IA3Config())
    assert codes(check_checkpoint(save(model, tmp_path / "ia3"))) == {"not-compared"}


def test_an_adapter_whose_keys_transformers_renamed(src, tmp_path):
    dense_model("gpt_neox").save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["dense", "lm_head", "embed_out"]))
    assert errors(check_checkpoint(save(model, src))) == set()


def test_a_resized_base_gets_advice(base, tmp_path):
    grown = load(base)
    grown.resize_token_embeddings(130)
    classifier = load(base, "AutoModelForSequenceClassification", num_labels=5)
    for model in with_lora(grown), with_lora(classifier, task_type="SEQ_CLS"):
        report = check_checkpoint(save(model, tmp_path / type(model).__name__))
        assert report.ok and codes(report) == {"wrong-shape"}


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    return save(with_lora(load(base)), tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def saved(original, src):
    return shutil.copytree(original, src)


def setting(**changes):
    return lambda folder: edit_json(folder / CONFIG, lambda config: config.update(changes))


def tensors(change):
    return lambda folder: rewrite(folder, change, WEIGHTS)


def renamed(old, new):
    return tensors(lambda t: t.update({key.replace(old, new): t.pop(key) for key in list(t)}))


SEEN_ALONE = {
    "nan": (tensors(lambda t: t[A][0].fill_(torch.nan)), "non-finite-weight"),
    "inf": (tensors(lambda t: t[B][0].fill_(torch.inf)), "non-finite-weight"),
    "zero": (tensors(lambda t: [t[k].zero_() for k in t if "lora_B" in k]), "untrained-adapter"),
    "empty": (tensors(dict.clear), "missing-tensor"),
    "lone A": (tensors(lambda t: t.pop(B)), "missing-tensor"),
    "not gathered": (tensors(lambda t: t.update({A: torch.ones(0)})), "wrong-shape"),
    "rank": (setting(r=4), "wrong-shape"),
    "alpha": (setting(lora_alpha="16"), "load-failed"),
    "NaN in a pattern": (setting(alpha_pattern={"q_proj": torch.nan}), "load-failed"),
    "broken pattern": (setting(alpha_pattern={"(q": 4}), "load-failed"),
    "pattern as a list": (setting(rank_pattern=["q_proj"]), "load-failed"),
    "endless copies": (setting(layer_replication=[[0, 2]] * 1000), "load-failed"),
    "unknown option": (setting(use_a_later_variant=True), "unknown-option"),
    "dropout": (setting(lora_dropout=None), "load-failed"),
    "rank as a float": (setting(r=8.0), "load-failed"),
    "type": (setting(peft_type="LORA9"), "load-failed"),
    "fewer targets": (setting(target_modules=["v_proj"]), "unused-tensor"),
    "wrapped twice": (renamed("base_model.model.", "base_model.model." * 2), "unused-tensor"),
    "compiled": (renamed("base_model.", "_orig_mod.base_model."), "unused-tensor"),
    "raw state dict": (renamed(".weight", ".default.weight"), "unused-tensor"),
    "no config": (lambda folder: (folder / CONFIG).unlink(), "missing-file"),
    "mark": (lambda f: (f / CONFIG).write_text((f / CONFIG).read_text(), "utf-8-sig"), "bad-json"),
}
SEEN_WITH_THE_BASE = {
    "lost layer": (tensors(lambda t: [t.pop(A), t.pop(B)]), "missing-tensor"),
    "more targets": (setting(target_modules=["q_proj", "v_proj", "k_proj"]), "missing-tensor"),
    "other width": (tensors(lambda t: t.update({A: torch.ones(8, 96)})), "wrong-shape"),
    "other depth": (renamed("layers.1", "layers.2"), "unused-tensor"),
    "lost head": (setting(modules_to_save=["lm_head"]), "load-failed"),
}


@pytest.mark.parametrize("name", SEEN_ALONE)
def test_faults_that_need_no_base(name, saved):
    damage, code = SEEN_ALONE[name]
    setting(base_model_name_or_path="elsewhere/model")(saved)
    damage(saved)
    assert {code for code, _ in errors(check_checkpoint(saved))} == {code}


@pytest.mark.parametrize("name", SEEN_WITH_THE_BASE)
def test_faults_against_the_base(name, saved, base):
    damage, code = SEEN_WITH_THE_BASE[name]
    damage(saved)
    assert code in {code for code, _ in errors(check_checkpoint(saved))}
    setting(base_model_name_or_path="elsewhere/model")(saved)
    assert codes(check_checkpoint(saved)) == {"not-compared"}
    assert main(["check", str(saved), "--base", str(base)]) == 1


def test_unknown_options_that_are_switched_off_pass(saved):
    setting(later_config=None, use_a_later_variant=False)(saved)
    assert check_checkpoint(saved).findings == []


def test_keys_from_a_compiled_model_are_explained(saved):
    renamed("base_model.model.", "base_model.model._orig_mod.")(saved)
    assert "torch.compile" in str(check_checkpoint(saved))


def test_keys_of_another_class_are_named(base, tmp_path):
    save(with_lora(load(base, "AutoModel")), tmp_path / "bare")
    setting(task_type=None, auto_mapping=None)(tmp_path / "bare")
    multimodal("qwen3_5").save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base")
    save(with_lora(model, task_type="CAUSAL_LM", target_modules=["q_proj"]), tmp_path / "text")
    (finding,) = check_checkpoint(tmp_path / "bare").findings
    assert (finding.code, finding.severity) == ("other-class", "warning")
    assert "LlamaModel" in finding.fix
    assert check_checkpoint(tmp_path / "text").findings == []  # as `safeq.load` builds it


@pytest.mark.parametrize("also_saved", [[], ["pooler"]])
def test_a_new_layer_that_was_not_saved(also_saved, src, tmp_path):
    dense_model("bert", "AutoModelForMaskedLM").save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base", "AutoModelForSequenceClassification")
    save(with_lora(model, task_type="SEQ_CLS", modules_to_save=[*also_saved]), src)
    expected = set() if also_saved else {("random-layer", "bert.pooler.dense")}
    assert errors(check_checkpoint(src)) == expected
    (tmp_path / "base" / "model.safetensors").unlink()  # the config alone cannot show it
    assert check_checkpoint(src).findings == []


def test_one_untrained_layer_is_a_warning(saved):
    tensors(lambda t: t[B].zero_())(saved)
    report = check_checkpoint(saved)
    assert report.ok and [(f.code, f.where) for f in report.findings] == [("untrained-adapter", Q)]


def test_convert_keeps_an_adapter(saved, dst, tmp_path):
    convert(saved, dst)
    convert(saved / WEIGHTS, tmp_path / "one.safetensors")
    assert contents(dst) == contents(saved)
    assert (tmp_path / "one.safetensors").read_bytes() == (saved / WEIGHTS).read_bytes()
