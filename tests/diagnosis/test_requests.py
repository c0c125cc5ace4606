"""What was asked for has happened: adapters have loaded, and names have matched."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.builders import relative_error, with_lora
from tests.diagnosis.setups import checkpoint, findings, load, said, said_in_training
from tests.experts import models as experts


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("base"))


def saved_adapter(model, folder, edit=lambda tensors: tensors, **config):
    model.save_pretrained(folder)
    file = folder / "adapter_model.safetensors"
    save_file(edit({key: tensor.clone() for key, tensor in load_file(file).items()}), file)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def renamed(old, new):
    return lambda tensors: {key.replace(old, new, 1): t for key, t in tensors.items()}


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("base_model", "_orig_mod.base_model", "saved under torch.compile"),
        ("layers.1.", "layers.1._orig_mod.", "2 of 4 layers"),
        ("base_model", "module.base_model", "DDP"),
        ("base_model", "base_model.model.base_model", "twice"),
        (".layers", ".language_model.layers", "model.language_model.layers.0.self_attn.q_proj"),
    ],
)
def test_an_adapter_whose_keys_match_no_layer(old, new, cause, trainable, base, tmp_path):
    saved_adapter(with_lora(load(base), task_type="CAUSAL_LM"), tmp_path, renamed(old, new))
    with said() as texts:
        model = peft.PeftModel.from_pretrained(load(base), tmp_path, is_trainable=trainable)
    assert len(texts) == 1 and cause in texts[0]
    finding = findings(model)["zero-adapter"]
    assert cause in finding.message and finding.severity == "error"

    saved_adapter(with_lora(load(base), task_type="CAUSAL_LM"), tmp_path)
    with said() as texts:
        model.load_adapter(tmp_path, "default", is_trainable=trainable)
    assert not texts and not findings(model)


def test_keys_that_peft_renames_wrongly_and_the_remedy(base, tmp_path):
    first = with_lora(load(base))
    tensors = load_file(saved_adapter(first, tmp_path) / "adapter_model.safetensors")
    with said() as texts:
        model = peft.PeftModel.from_pretrained(load(base), tmp_path, key_mapping={"v_proj": "v"})
    assert "peft has renamed them" in texts[0] and "`.default` put before" in texts[0]
    model.load_state_dict(renamed(".weight", ".default.weight")(tensors), strict=False)
    assert not findings(model)
    assert relative_error(experts.logits(model), experts.logits(first)) < 1e-6


def test_a_zero_adapter_that_was_loaded_before_patch(base, tmp_path):
    saved_adapter(with_lora(load(base)), tmp_path, renamed("base_model", "_orig_mod.base_model"))
    with said():
        model = peft.PeftModel.from_pretrained(load(base, stock=True), tmp_path)
    assert "_orig_mod." in findings(model)["zero-adapter"].message


def test_an_adapter_that_training_left_partly_zero_is_only_in_the_report(base, tmp_path):
    model = with_lora(load(base))
    model.base_model.model.model.layers[1].self_attn.v_proj.lora_B["default"].weight.data.zero_()
    assert not findings(model)
    with said() as texts:
        model = peft.PeftModel.from_pretrained(load(base), saved_adapter(model, tmp_path))
    (finding,) = findings(model).values()
    assert finding.code == "partly-zero-adapter" and finding.where.endswith("1.self_attn.v_proj")
    assert not texts


def test_a_new_adapter_is_rightly_zero(base, tmp_path):
    with said() as texts:
        model = peft.PeftModel.from_pretrained(
            load(base), saved_adapter(with_lora(load(base)), tmp_path)
        )
        model.add_adapter("new", peft.LoraConfig())
        model.set_adapter("new")
        model.load_state_dict(model.state_dict())
    assert not texts and not said_in_training(model) and not findings(model)


def as_peft_018(tensors):
    """The factors of each expert's transposed update."""
    for a in [key for key in tensors if "lora_A" in key and "experts" in key]:
        A, B = tensors[a], tensors[b := a.replace("lora_A", "lora_B")]
        tensors[a] = B.unflatten(1, (4, -1)).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[b] = A.unflatten(0, (-1, 4)).permute(2, 1, 0).flatten(1).contiguous()
    return tensors


@pytest.mark.parametrize("stacks", [experts.STACKS, experts.STACKS[:1]], ids=["both", "square"])
def test_an_expert_adapter_from_an_older_peft(stacks, tmp_path):
    dense = experts.dense_model(moe_intermediate_size=32, num_hidden_layers=1)
    dense.save_pretrained(base := tmp_path / "base")
    first = experts.with_adapter(load(base), target_parameters=stacks)
    adapter = saved_adapter(first, tmp_path / "adapter", as_peft_018, peft_version="0.18.1")
    with said() as texts:
        model = peft.PeftModel.from_pretrained(load(base), adapter)
    if len(stacks) == 1:
        assert "old-expert-layout" in texts[0] and set(findings(model)) == {"old-expert-layout"}
        return
    assert not texts and not findings(model)
    again = peft.PeftModel.from_pretrained(load(base), saved_adapter(model, tmp_path / "again"))
    for each in model, again:
        assert relative_error(experts.logits(each), experts.logits(first)) < 1e-5


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("target_modules", ["q_proj", "wrong"]),
        ("target_parameters", ["wrong"]),
        ("exclude_modules", ["layers.0.self_attn.q_proj", "wrong"]),
        ("modules_to_save", ["lm_head", "wrong"]),
        ("rank_pattern", {r"layers\.0\..*q_proj": 2, "wrong": 2}),
        ("alpha_pattern", {"q_proj": 2, "wrong": 2}),
    ],
)
def test_a_name_that_matches_nothing(option, value, base):
    with said() as texts:
        model = with_lora(load(base), **{"target_modules": ["q_proj"], option: value})
    assert len(texts) == 1 and not said_in_training(model)
    assert f"{option} of the adapter 'default', 'wrong' matches no" in texts[0]
    assert set(findings(model)) == {"unmatched-name"}


def test_names_match_under_torchs_wrappers(base):
    model = with_lora(load(base), target_modules="all-linear")
    layers = model.base_model.model.model.layers
    layers[0] = torch.compile(layers[0], backend="eager")
    assert not findings(model)


@pytest.mark.parametrize("named", [False, True])
def test_experts_that_all_linear_leaves_out(named, tmp_path):
    model = load(checkpoint(tmp_path, "gpt_oss", num_local_experts=4, head_dim=16))
    stacks = ["experts.down_proj", "experts.gate_up_proj"]
    with said() as texts:
        model = with_lora(model, target_modules="all-linear", target_parameters=stacks * named)
    assert [f"target_parameters={stacks}" in text for text in texts] == [True] * (not named)
    assert ("experts-not-adapted" in findings(model)) == (not named)


def test_experts_that_are_left_out_on_purpose(tmp_path):
    model = load(checkpoint(tmp_path, "mixtral"))
    assert not findings(with_lora(model, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(
    ("entry", "fix"),
    [("layers.1", "'model.layers.1'"), ("down_prj", "'down_proj'"), ("model.layers.1.mlp", None)],
)
def test_a_skip_list_entry_that_matches_nothing(entry, fix, stock, base):
    with said():
        model = load(base, stock=stock, skip=["lm_head", "embed_tokens", entry])
    finding = findings(model).get("unmatched-name")
    assert finding is None if fix is None else (entry in finding.message and fix in finding.fix)


def test_the_heads_that_peft_adds_need_not_exist(base):
    model = load(base, transformers.AutoModelForSequenceClassification)
    assert not findings(with_lora(model, task_type="SEQ_CLS"))
