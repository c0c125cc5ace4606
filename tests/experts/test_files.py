"""The forms in which experts are saved."""

import re
import shutil

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import safeq
from safeq.errors import CheckpointError
from tests.builders import quantization_config, relative_error
from tests.experts.models import (
    decoded,
    load,
    logits,
    packed_names,
    parametrized,
    rounded,
    with_adapter,
)

STACK = "model.layers.1.mlp.experts.down_proj"
PIECE = "model.layers.1.mlp.experts.10.up_proj.weight"
# peft 0.19 raises a TypeError for any adapter on a Qwen mixture or Mixtral, without safeq too.
PEFT_LOADS_ON_MIXTURES = Version(peft.__version__) >= Version("0.20")
by_expert = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.9"),
    reason="this transformers joins experts before safeq sees them",
)


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def save_like_transformers_4(folder, target, kind):
    """It quantized every expert's matrices apart, and the routers. Returns the decoded model."""
    config = quantization_config(kind, torch.float32)
    options = dict(quant_type=config.bnb_4bit_quant_type)
    double = config.bnb_4bit_use_double_quant

    def linear(tensors):
        return [k for k, v in tensors.items() if ".layers." in k and v.dim() == 2]

    def pack(tensors):
        for key in linear(tensors):
            tensors[key], state = bnb.functional.quantize_4bit(
                tensors[key], compress_statistics=double, **options
            )
            tensors.update({f"{key}.{k}": v for k, v in state.as_dict(packed=True).items()})

    def round_off(tensors):
        tensors.update({k: rounded(tensors[k], double=double, **options) for k in linear(tensors)})

    shutil.copytree(folder, target / "oracle")
    edit(target / "oracle", round_off)
    oracle = AutoModelForCausalLM.from_pretrained(target / "oracle")
    shutil.copytree(folder, target, dirs_exist_ok=True)
    edit(target, pack)
    saved = type(oracle.config).from_pretrained(target)
    saved.quantization_config = config
    saved.save_pretrained(target)
    return oracle


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_the_saved_stacks_are_bitsandbytes_own_bit_for_bit(kind, checkpoints, tmp_path):
    dense, folder = checkpoints(kind)
    load(folder).save_pretrained(tmp_path)
    ours = {k: v for k, v in load_file(tmp_path / "model.safetensors").items() if "experts" in k}
    stock = parametrized(dense, quant_type="nf4").state_dict()
    assert ours.keys() == {key for key in stock if "experts" in key}
    assert all(torch.equal(tensor, stock[key]) for key, tensor in ours.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bytes_stored_as_floats_survive_a_load_in_another_dtype(dtype, folder, tmp_path):
    model = load(folder, "nf4_bf16store")
    model.save_pretrained(tmp_path)
    again = safeq.load(tmp_path, device_map="cpu", dtype=dtype)
    for name in packed_names(model):
        first, second = (m.get_parameter(name).data for m in (model, again))
        assert first.dtype == second.dtype == torch.bfloat16
        assert torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def test_an_early_transformers_is_named_as_the_cause(folder, tmp_path, monkeypatch):
    save_like_transformers_4(folder, tmp_path, "nf4")
    monkeypatch.setattr("safeq.loading.quantizer._EDITS_CONVERSIONS", False)
    with pytest.raises(RuntimeError, match=r"Upgrade to transformers 5\.9"):
        safeq.load(tmp_path, device_map="cpu")


@by_expert
@pytest.mark.parametrize(("model", "kind"), [("qwen3_moe", "nf4_nested"), ("mixtral", "fp4")])
def test_a_checkpoint_of_transformers_4_loads_without_loss(model, kind, checkpoints, tmp_path):
    oracle = save_like_transformers_4(checkpoints(model)[1], tmp_path, kind)
    loaded = safeq.load(tmp_path, device_map="cpu")
    assert len(list(safeq.experts.stacks(loaded))) == 4
    assert relative_error(logits(loaded), logits(oracle)) < 1e-5
    loaded.save_pretrained(tmp_path / "fused")
    assert torch.equal(logits(safeq.load(tmp_path / "fused", device_map="cpu")), logits(loaded))


def test_the_dense_experts_of_a_stock_4_bit_checkpoint_are_quantized(folder, tmp_path):
    config = quantization_config("nf4_nested", torch.float32)
    options = dict(quantization_config=config, device_map="cpu")  # a GPU may give other bits
    stock = AutoModelForCausalLM.from_pretrained(folder, **options)
    stock.save_pretrained(tmp_path)
    assert torch.equal(logits(safeq.load(tmp_path, device_map="cpu")), logits(load(folder)))


def test_fused_dense_stacks_load_from_safetensors_and_from_a_bin(dense, folder, tmp_path):
    expected = logits(load(folder))
    dense.save_pretrained(tmp_path, save_original_format=False)
    assert torch.equal(logits(load(tmp_path)), expected)
    (tmp_path / "model.safetensors").unlink()
    torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(logits(load(tmp_path)), expected)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_adapters_move_between_safeq_and_a_dense_stock_model(kind, checkpoints, tmp_path):
    if kind != "gpt_oss" and not PEFT_LOADS_ON_MIXTURES:
        pytest.skip("this peft cannot load the adapter")
    dense, folder = checkpoints(kind)
    base = load(folder)
    oracle = decoded(dense, base)
    model = with_adapter(base)
    model.save_pretrained(tmp_path / "ours")
    stock = peft.PeftModel.from_pretrained(oracle, tmp_path / "ours")
    assert relative_error(logits(model), logits(stock)) < 1e-5

    stock.save_pretrained(tmp_path / "stock")
    again = peft.PeftModel.from_pretrained(load(folder), tmp_path / "stock")
    assert torch.equal(logits(again), logits(model))
    direct = load(folder)
    direct.load_adapter(str(tmp_path / "stock"))
    assert torch.equal(logits(direct), logits(model))


def without(pattern):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if re.search(pattern, key)]


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key]).contiguous()})


def exchanged(tensors):
    """A stack with the same number of values, but rows and columns exchanged."""
    key = f"{STACK}.quant_state.bitsandbytes__nf4"
    state = bnb.utils.unpack_tensor_to_dict(tensors[key])
    tensors[key] = bnb.utils.pack_dict_to_tensor(state | {"shape": [12, 96, 64]})


DAMAGE = {
    "expert missing": ("dense", without(r"1\.mlp\.experts\.5\."), "12 experts, but .* 11 tensors"),
    "expert transposed": ("dense", changed(PIECE, torch.t), r"\[96, 64\], but .* \[64, 96\]"),
    "stack short": ("fused", changed(STACK, lambda t: t[1:]), rf"no {STACK} of \[12, 64, 96\]"),
    "scales missing": ("packed", without(f"{STACK}.absmax"), f"{STACK}. absmax"),
    "state missing": ("packed", without(rf"{STACK}\."), f"{STACK}. quant_state"),
    "bytes short": ("packed", changed(STACK, lambda t: t[8:]), f"{STACK}. weight"),
    "scales NaN": ("packed", changed(f"{STACK}.nested_absmax", torch.acosh), "finite values"),
    "stack transposed": ("packed", exchanged, rf"{STACK}. shape: expected \[12, 64, 96\]"),
    "one expert's scales missing": ("old", without(f"{PIECE}.absmax"), "11 tensors named .*absmax"),
    "one expert's bytes short": ("old", changed(PIECE, lambda t: t[8:]), r"gate_up_proj\[10\]"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=by_expert if "expert" in name else ()) for name in DAMAGE]
)
def test_a_damaged_checkpoint_is_refused_by_name(name, dense, folder, tmp_path):
    form, change, message = DAMAGE[name]
    if form == "old":
        save_like_transformers_4(folder, tmp_path, "nf4")
    else:
        model = load(folder) if form == "packed" else dense
        model.save_pretrained(tmp_path, save_original_format=form != "fused")
    edit(tmp_path, change)
    with pytest.raises((CheckpointError, ValueError), match=message):
        safeq.load(tmp_path, device_map="cpu")
