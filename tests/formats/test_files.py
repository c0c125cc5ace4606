"""Saving published models, `safeq check` on them, and what is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import safeq
from safeq.checkpoints.check import check_checkpoint
from safeq.errors import CheckpointError, QuantStateError
from safeq.weights import layers_and_stacks
from tests.builders import quantization_config, relative_error
from tests.checkpoints.saved import WEIGHTS, errors
from tests.experts.models import first_experts, logits
from tests.formats.published import CASES, PACKED
from tests.formats.test_training import adapted

STACK = "model.layers.1.mlp.experts.down_proj"
LAYER = "model.layers.1.mlp.down_proj"
PIECE = "model.layers.1.mlp.experts.10.up_proj.weight"


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("case", [*PACKED, "int4 block"])
def test_saving_gives_the_published_files_back(case, published, tmp_path):
    checkpoint = published(case)
    checkpoint.load().save_pretrained(tmp_path)
    ours, theirs = (load_file(folder / WEIGHTS) for folder in (tmp_path, checkpoint.folder))
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert ours[key].dtype == tensor.dtype and torch.equal(ours[key], tensor), key
    assert settings(tmp_path) == settings(checkpoint.folder)


def test_a_new_head_is_saved_as_ignored(published, tmp_path):
    model_class = transformers.AutoModelForSequenceClassification
    model = published("int4").load(model_class=model_class)
    model.save_pretrained(tmp_path)
    assert settings(tmp_path)["ignore"] == ["lm_head", "score"]
    assert torch.equal(logits(safeq.load(tmp_path, model_class=model_class)), logits(model))


@pytest.mark.parametrize("case", CASES)
def test_safeq_check_finds_nothing_and_names_the_format(case, published):
    report = check_checkpoint(published(case).folder)
    assert not report.findings
    assert case.split()[0] in str(report).lower()


@pytest.mark.parametrize("case", ["mxfp4", "int4 experts"])
def test_safeq_check_says_that_a_mixture_with_nf4_needs_safeq(case, published, tmp_path):
    published(case).load(quantization_config=quantization_config("nf4")).save_pretrained(tmp_path)
    assert [f.code for f in check_checkpoint(tmp_path).findings] == ["needs-safeq-load"]


def test_safeq_check_compares_an_adapter_with_its_published_base(published, tmp_path):
    adapted(published("mxfp4").load()).save_pretrained(tmp_path)
    assert not check_checkpoint(tmp_path).findings


def test_experts_that_were_made_dense_are_not_saved_as_published(published, tmp_path):
    config = quantization_config("nf4", torch.float32)
    config.llm_int8_skip_modules = [".*self_attn", "model.layers.0.mlp"]
    model = published("mxfp4").load(quantization_config=config)
    assert relative_error(logits(model), logits(published("mxfp4").oracle())) < 1e-5
    model.save_pretrained(tmp_path)
    assert settings(tmp_path)["quant_method"] == "bitsandbytes"
    assert torch.equal(logits(safeq.load(tmp_path, device_map="cpu")), logits(model))


def changing(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key]).contiguous()})


def setting(key, value):
    return lambda tensors: tensors[key].view(-1)[-1:].fill_(value)


def both(first, second):
    return lambda tensors: (first(tensors), second(tensors))


DAMAGE = {
    "NaN exponent": ("mxfp4", setting(f"{STACK}_scales", 255), "bad-scales"),
    "huge exponent": ("mxfp4", setting(f"{STACK}_scales", 254), "bad-scales"),
    "few exponents": ("mxfp4", changing(f"{STACK}_scales", lambda t: t[..., :2]), "wrong-size"),
    "no exponents": ("mxfp4", lambda t: t.pop(f"{STACK}_scales"), "missing-state"),
    "cast blocks": ("mxfp4", changing(f"{STACK}_blocks", torch.Tensor.half), "invalid-state"),
    "NaN scale": ("int4", setting(f"{LAYER}.weight_scale", torch.nan), "bad-scales"),
    "scales turned": ("int4", changing(f"{LAYER}.weight_scale", torch.t), "wrong-size"),
    "another group": ("int4", changing(f"{LAYER}.weight_scale", lambda t: t[:, :1]), "wrong-size"),
    "stated shape": ("int4", setting(f"{LAYER}.weight_shape", 120), "wrong-size"),
    "no scales": ("int4", lambda t: t.pop(f"{LAYER}.weight_scale"), "missing-state"),
    "g_idx": (
        "int4",
        lambda t: t.update({f"{LAYER}.weight_g_idx": torch.ones(8)}),
        "invalid-state",
    ),
    "NaN in an expert": ("int4 experts", setting(f"{PIECE}_scale", torch.nan), "bad-scales"),
    "NaN FP8 scale": ("fp8", setting(f"{LAYER}.weight_scale_inv", torch.nan), "bad-scales"),
    "few FP8 scales": ("fp8", changing(f"{LAYER}.weight_scale_inv", lambda t: t[:1]), "wrong-size"),
    "no FP8 scales": ("fp8", lambda t: t.pop(f"{LAYER}.weight_scale_inv"), "missing-state"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_named_by_load_and_by_check(name, published, tmp_path):
    case, change, code = DAMAGE[name]
    damaged = published(case).copy(tmp_path / "damaged", change)
    with pytest.raises(QuantStateError) as caught:
        damaged.load()
    assert caught.value.code == code and caught.value.layer.startswith("model.layers.1.mlp.")
    ((found, where),) = errors(check_checkpoint(damaged.folder))
    assert found == code and where.startswith("model.layers.1.mlp.")


def rows(count, *keys):
    return lambda tensors: tensors.update({key: tensors[key][:count].clone() for key in keys})


SHAPES = {
    "mxfp4": rows(11, f"{STACK}_blocks", f"{STACK}_scales"),
    "int4": both(
        rows(32, f"{LAYER}.weight_packed", f"{LAYER}.weight_scale"),
        changing(f"{LAYER}.weight_shape", lambda _: torch.tensor([32, 128])),
    ),
    "fp8": rows(40, f"{LAYER}.weight"),
}


@pytest.mark.parametrize("case", SHAPES)
def test_a_valid_weight_of_another_shape_is_refused(case, published, tmp_path):
    damaged = published(case).copy(tmp_path / "damaged", SHAPES[case])
    with pytest.raises((QuantStateError, CheckpointError), match="down_proj"):
        damaged.load()
    assert {code for code, _ in errors(check_checkpoint(damaged.folder))} == {"wrong-shape"}


@pytest.mark.parametrize("ends", [["_scale"], ["_packed", "_scale", "_shape"]])
def test_a_missing_expert_is_refused(ends, published, tmp_path):
    damaged = published("int4 experts").copy(
        tmp_path / "damaged", lambda tensors: [tensors.pop(PIECE + end) for end in ends]
    )
    with pytest.raises(CheckpointError, match=r"experts\.gate_up_proj.* 11 "):
        damaged.load()
    assert errors(check_checkpoint(damaged.folder))


def test_damage_in_a_live_model_is_named(published):
    model = published("mxfp4").load()
    first_experts(model).down_proj.quant_state.absmax[5] = 255
    assert ("bad-scales", "model.layers.0.mlp.experts.down_proj") in errors(safeq.check(model))
    with pytest.raises(QuantStateError, match="NaN"):
        logits(model)

    model = published("int4").load()
    next(layers_and_stacks(model))[1].weight.quant_state.absmax[5] = torch.nan
    with pytest.raises(QuantStateError, match="finite scales"):
        logits(model)


def test_a_stack_in_the_other_orientation_is_not_loaded(published):
    checkpoint = published("mxfp4")
    models = checkpoint.load(), safeq.load(checkpoint.dense, device_map="cpu")
    for target, source in models, models[::-1]:
        with pytest.raises(QuantStateError, match="quant_type"):
            first_experts(target).load_state_dict(first_experts(source).state_dict())


def weights(**fields):
    return lambda config: config["config_groups"]["group_0"]["weights"].update(fields)


def group(**fields):
    return lambda config: config["config_groups"]["group_0"].update(fields)


SCHEMES = {
    "zero points": weights(symmetric=False),
    "reordered groups": weights(actorder="group"),
    "8-bit int weights": weights(num_bits=8),
    "4-bit float weights": weights(type="float"),
    "one scale for each channel": weights(strategy="channel", group_size=None),
    "groups of 16": weights(group_size=16),
    "quantized activations": group(input_activations={"num_bits": 8}),
    "the format marlin-24": group(format="marlin-24"),
    "sparsity": lambda config: config.update(sparsity_config={"format": "sparse-24-bitmask"}),
    "rotated weights": lambda config: config.update(transform_config={"config_groups": {}}),
    "a quantized KV cache": lambda config: config.update(kv_cache_scheme={"num_bits": 8}),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_other_schemes_are_refused_by_name(name, published, tmp_path):
    other = published("int4").copy(tmp_path / "other", config=SCHEMES[name])
    with pytest.raises(ValueError, match=f"compressed-tensors with {name}"):
        other.load()
    (finding,) = check_checkpoint(other.folder).findings
    assert finding.code == "not-compared" and name in finding.fix


def test_ordering_that_only_calibration_sees_is_taken(published, tmp_path):
    other = published("int4").copy(tmp_path / "other", config=weights(actorder="weight"))
    assert torch.equal(logits(other.load()), logits(published("int4").load()))


def test_configs_that_cannot_be_honoured(published):
    checkpoint = published("mxfp4")
    assert first_experts(checkpoint.load(quantization_config=transformers.Mxfp4Config()))
    with pytest.raises(ValueError, match="asks for a dense model"):
        checkpoint.load(quantization_config=transformers.Mxfp4Config(dequantize=True))
    with pytest.raises(ValueError, match="load_in_8bit"):
        checkpoint.load(quantization_config=quantization_config("int8"))
    with pytest.raises(ValueError, match="asks for mxfp4"):
        published("int4").load(quantization_config=transformers.Mxfp4Config())
