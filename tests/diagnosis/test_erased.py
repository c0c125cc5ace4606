"""A dense merge that is quantized again: `load` keeps it, and `patch` and `check` see it lost."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import safeq
from safeq.diagnosis.erased import RECORD
from safeq.merging.math import Sum
from safeq.weights import quantize, quantize_dense, quantized_layers
from tests.builders import TINY_SIZES, exact_weight, quantization_config, token_batch, with_lora

SIZES = TINY_SIZES | dict(hidden_size=256, intermediate_size=512, num_hidden_layers=1)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    gpt2 = transformers.GPT2Config(vocab_size=128, n_embd=160, n_layer=1, n_head=2, n_inner=999)
    for config in transformers.LlamaConfig(**SIZES), gpt2:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / config.model_type)
    return folder


def by_stock(folder, kind):
    options = {"quantization_config": quantization_config(kind)} if kind else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


def by_safeq(folder, kind):
    return safeq.load(folder, quantization_config=quantization_config(kind), device_map="cpu")


def tuned(model, size=0.005, targets="all-linear"):
    """With an adapter of that size beside each weight, as a short fine-tune leaves it."""
    model = with_lora(model, target_modules=targets, fan_in_fan_out="GPT2" in type(model).__name__)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            A, B = layer.lora_A.default.weight.data, layer.lora_B.default.weight.data
            B *= size * 0.04 / (2 * B @ A).std()
    return model


def weights(model):
    return torch.cat([exact_weight(layer).flatten() for _, layer in quantized_layers(model)])


def dense_merge(base, kind, folder, **options):
    """Saves it, and returns the weights without and with the adapter."""
    model = tuned(by_stock(base, kind), **options)
    before, names = weights(model), [n for n, _ in quantized_layers(model.get_base_model())]
    merged = safeq.merge(model)
    merged.save_pretrained(folder)
    layers = [merged.get_submodule(name.removesuffix(".base_layer")) for name in names]
    after = [m.weight if isinstance(m, torch.nn.Linear) else m.weight.T for m in layers]
    return before, torch.cat([weight.flatten() for weight in after]).double()


def kept(model, before, after):
    return ((weights(model) - before) @ (after - before) / (after - before).square().sum()).item()


def codes(model):
    return [finding.code for finding in safeq.check(model).findings if "merge" in finding.code]


def drop_record(folder):
    config = json.loads((folder / "config.json").read_text())
    del config[RECORD]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("kind", ["nf4_nested", "fp4", "int8"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_stock_erases_a_dense_merge_and_load_keeps_it(bases, architecture, kind, tmp_path):
    size = 0.001 if kind == "int8" else 0.005
    before, after = dense_merge(bases / architecture, kind, tmp_path, size=size)
    for _ in "with its record", "without":
        model = by_stock(tmp_path, kind)
        assert kept(model, before, after) < 0.5
        assert codes(model) == ["erased-merge"]
        with pytest.warns(UserWarning, match=r"(?s)fine-tune is gone.*safeq\.load"):
            assert not safeq.patch(with_lora(model, fan_in_fan_out=architecture == "gpt2")).ok

        model = by_safeq(tmp_path, kind)
        assert kept(model, before, after) == pytest.approx(1, abs=0.08)
        assert codes(model) == [] and not hasattr(model.config, RECORD)
        assert model(**token_batch()).loss.isfinite()
        if hasattr(transformers.AutoConfig.from_pretrained(tmp_path), RECORD):
            drop_record(tmp_path)


def test_what_load_has_rounded_repeats_and_survives_saving(bases, tmp_path):
    dense_merge(bases / "llama", "nf4_nested", tmp_path / "dense")
    state = torch.get_rng_state()
    model = by_safeq(tmp_path / "dense", "nf4_nested")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(weights(by_safeq(tmp_path / "dense", "nf4_nested")), weights(model))
    safeq.unpatch(model)
    assert codes(model) == []
    model.save_pretrained(tmp_path / "again")
    again = by_stock(tmp_path / "again", None)
    assert torch.equal(weights(again), weights(model)) and codes(again) == []


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_dense_merge_survives_load_state_dict(bases, kind, tmp_path):
    before, after = dense_merge(bases / "llama", kind, tmp_path, size=0.002)
    model = by_safeq(bases / "llama", kind)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert kept(model, before, after) == pytest.approx(1, abs=0.08)


def test_the_record_outlives_the_dense_files(bases, tmp_path):
    before, after = dense_merge(bases / "llama", "nf4", tmp_path / "dense", size=0.03)
    model = by_stock(tmp_path / "dense", "nf4")
    recorded = getattr(model.config, RECORD)["kept_by_nearest"]
    assert recorded == pytest.approx(kept(model, before, after), abs=0.05)
    model.save_pretrained(tmp_path / "4-bit")
    shutil.rmtree(tmp_path / "dense")
    assert codes(model) == codes(by_stock(tmp_path / "4-bit", None)) == ["erased-merge"]
    with pytest.warns(UserWarning, match="erased-merge"):
        safeq.load(tmp_path / "4-bit", device_map="cpu")


def test_pefts_merge_on_a_dequantized_base(bases, tmp_path):
    """It has no record, and leaves most layers as they were."""
    quantized = by_stock(bases / "llama", "nf4_nested")
    before = weights(quantized)
    dense = by_stock(bases / "llama", None)
    for name, layer in quantized_layers(quantized):
        dense.get_submodule(name).weight.data.copy_(exact_weight(layer))
    merged = tuned(dense, targets=["down_proj"]).merge_and_unload()
    merged.save_pretrained(tmp_path, max_shard_size="200KB")
    assert codes(by_stock(tmp_path, "nf4_nested")) == ["erased-merge"]

    ours, stocks = by_safeq(tmp_path, "nf4_nested"), by_stock(tmp_path, "nf4_nested")
    after = merged.model.layers[0].mlp.down_proj.weight.flatten().double()
    change, last = after - before[-len(after) :], slice(-len(after), None)
    assert (weights(ours) - before)[last] @ change / change.square().sum() > 0.9
    assert torch.equal(weights(ours)[: last.start], weights(stocks)[: last.start])


@pytest.mark.parametrize("subfolder", ["", "merged"])
def test_anothers_merge_in_pickled_files_or_a_subfolder(bases, subfolder, tmp_path):
    folder = tmp_path / subfolder
    dense_merge(bases / "llama", "nf4", folder)
    drop_record(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        subfolder=subfolder,
        quantization_config=quantization_config("nf4"),
        device_map="cpu",
    )
    assert codes(model) == ["erased-merge"]


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8"])
@pytest.mark.parametrize("part", ["expert", "rows", "columns"])
def test_a_merge_into_a_small_part_of_a_weight_is_kept(kind, part):
    torch.manual_seed(0)
    shape, dtype = (32, 64, 512), torch.bfloat16

    def quantized(stack):
        weight = quantize_dense(stack, shape, kind, double=kind == "nf4")
        return Sum(weight).dense(torch.float32).view(shape)

    base = quantized(torch.randn(shape, dtype=dtype))
    assert quantize.grid_fit(base, kind, dtype) == quantize.UNCHANGED
    change = torch.zeros(shape)
    place = {"expert": change[7], "rows": change[20, 5:37], "columns": change[..., 70:78]}[part]
    place.normal_(0, 0.002 if kind == "int8" else 0.02)
    moved = quantized((base + change).to(dtype)) - quantized(base.to(dtype))
    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15)
    if part != "columns":  # other rows get no noise, but for the few that have no zero to tell
        assert (moved[25:].norm(dim=-1) / base[25:].norm(dim=-1)).quantile(0.75) < 0.002


def test_an_nf4_merge_is_erased_in_fp4_too(bases, tmp_path):
    """The blocks and their scales are the same, so each NF4 code has a fixed nearest FP4 code."""
    dense_merge(bases / "llama", "nf4", tmp_path / "merged", size=0.002)
    dense_merge(bases / "llama", "nf4", tmp_path / "bare", size=0)
    saved = [load_file(tmp_path / name / "model.safetensors") for name in ("merged", "bare")]
    model = by_stock(tmp_path / "merged", "fp4")
    keys = [f"{name}.weight" for name, _ in quantized_layers(model)]
    after, before = (torch.cat([file[key].flatten() for key in keys]).double() for file in saved)
    moved = weights(model) - weights(by_stock(tmp_path / "bare", "fp4"))
    assert moved @ (after - before) / (after - before).square().sum() < 0.3
    assert codes(model) == ["erased-merge"]
    assert kept(by_safeq(tmp_path / "merged", "fp4"), before, after) == pytest.approx(1, abs=0.3)


def no_adapter(base, folder):
    dense_merge(base, "nf4", folder, size=0)


def large_adapter(base, folder):
    dense_merge(base, "nf4", folder, size=0.3)


def other_format(base, folder):
    dense_merge(base, "int8", folder)


def onto_the_original(base, folder):
    tuned(by_stock(base, None)).merge_and_unload().save_pretrained(folder)


def trained_on_in_full(base, folder):
    dense_merge(base, "nf4", folder / "first")
    model = by_stock(folder / "first", None)
    for parameter in model.parameters():
        parameter.data += 0.3 * parameter.std() * torch.randn_like(parameter)
    model.save_pretrained(folder)
    assert hasattr(model.config, RECORD)


def malformed_record(base, folder):
    model = by_stock(base, None)
    setattr(model.config, RECORD, {"base": "nf4", "kept_by_nearest": 0, "codes": "no"})
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    "save",
    [
        no_adapter,
        large_adapter,
        other_format,
        onto_the_original,
        trained_on_in_full,
        malformed_record,
    ],
)
def test_a_sound_checkpoint_is_not_accused_and_loads_as_in_stock(bases, save, tmp_path):
    save(bases / "llama", tmp_path)
    model = by_stock(tmp_path, "nf4_nested")
    assert codes(model) == []
    assert torch.equal(weights(by_safeq(tmp_path, "nf4_nested")), weights(model))


def test_a_merge_saved_over_the_base_does_not_accuse_another_model(bases, tmp_path):
    shutil.copytree(bases / "llama", tmp_path / "name")
    model = by_stock(tmp_path / "name", "nf4")
    torch.manual_seed(1)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path / "b")
    shutil.rmtree(tmp_path / "name")
    dense_merge(tmp_path / "b", "nf4", tmp_path / "name")
    assert codes(model) == []


def decoded_from(levels, width):
    def decode(values):
        blocks = values.view(-1, width)
        scales = blocks.abs().amax(1, keepdim=True) / max(levels)
        grid = torch.tensor(levels)
        nearest = ((blocks / scales).abs()[..., None] - grid).abs().argmin(-1)
        return (grid[nearest] * blocks.sign() * scales).view_as(values)

    return decode


WEIGHTS = {
    "heavy tails": lambda w: w / torch.rand_like(w).sqrt(),
    "outlier columns": lambda w: w * torch.where(torch.arange(512) % 50 == 0, 300, 1),
    "pruned": lambda w: w * (w.abs() > 0.7),
    "uniform": lambda w: torch.rand_like(w) - 0.5,
    "zeros": torch.zeros_like,
    "identity": lambda w: torch.eye(512),
    "binary": torch.sign,
    "ternary": lambda w: w.round().clamp(-1, 1),
    "fp8": lambda w: (100 * w).clamp(-448, 448).to(torch.float8_e4m3fn).float(),
    "int4": decoded_from(list(range(8)), 128),
    "int8": decoded_from(list(range(128)), 512),
    "e2m1": decoded_from([0, 0.5, 1, 1.5, 2, 3, 4, 6], 32),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_unusual_weights_are_not_taken_for_a_merge(name):
    torch.manual_seed(0)
    weight = WEIGHTS[name](torch.randn(512, 512)).bfloat16()
    for kind in "nf4", "fp4", "int8":
        assert not quantize.grid_fit([weight], kind).erased, kind
