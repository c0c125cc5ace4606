"""Checkpoints with 4-bit experts, which only `safeq.load` reads."""

import shutil

import bitsandbytes as bnb
import pytest
import torch

from safeq.checkpoints import check_checkpoint, convert
from safeq.cli import main
from tests.builders import quantization_config, token_batch, with_lora
from tests.checkpoints.saved import codes, contents, edit_json, errors, rewrite
from tests.experts.models import STACKS, dense_model, load

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    dense_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def original(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    load(dense).save_pretrained(folder)
    return folder


@pytest.fixture
def fused(original, src):
    return shutil.copytree(original, src)


@pytest.fixture
def by_expert(dense, src):
    """As transformers 4 saved it: every linear layer but the head is packed, the router too."""

    def quantize(tensors):
        for key in [key for key in tensors if "proj" in key or "mlp.gate" in key]:
            tensors[key], state = bnb.functional.quantize_4bit(tensors[key], quant_type="nf4")
            tensors |= {f"{key}.{name}": t.clone() for name, t in state.as_dict(True).items()}

    rewrite(shutil.copytree(dense, src), quantize)
    settings = quantization_config("nf4", torch.float32).to_dict()
    edit_json(src / "config.json", lambda config: config.update(quantization_config=settings))
    return src


@pytest.mark.parametrize(("form", "words"), [("fused", "fused"), ("by_expert", "transformers 4")])
def test_sound_experts_are_said_to_need_safeq_load(form, words, request, dst, capsys):
    saved = request.getfixturevalue(form)
    assert main(["check", str(saved)]) == 3
    out = capsys.readouterr().out
    assert "safeq: 1 warning" in out and words in out and "safeq.load" in out
    assert codes(convert(saved, dst)) == {"needs-safeq-load"} and contents(dst) == contents(saved)
    assert load(dst, "nf4_nested" if form == "fused" else "nf4")(**token_batch()).loss.isfinite()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_renamed_and_transposed_stacks_pass(family, src, dst):
    dense_model(family, num_hidden_layers=1).save_pretrained(src)
    load(src).save_pretrained(dst)
    assert codes(check_checkpoint(dst)) == {"needs-safeq-load"}


@pytest.mark.parametrize("lost", [".nested_absmax", "."])
def test_a_stack_that_lost_its_state(lost, fused):
    rewrite(fused, lambda t: [t.pop(key) for key in list(t) if key.startswith(DOWN + lost)])
    assert errors(check_checkpoint(fused)) == {("missing-state", DOWN)}


def test_stacks_are_compared_with_the_config(fused):
    edit_json(fused / "config.json", lambda config: config.update(moe_intermediate_size=64))
    assert ("wrong-shape", DOWN) in errors(check_checkpoint(fused))


def test_a_lost_expert(by_expert):
    rewrite(by_expert, lambda t: [t.pop(k) for k in list(t) if "1.mlp.experts.7.down" in k])
    assert errors(check_checkpoint(by_expert)) == {("wrong-shape", DOWN)}


def test_convert_repairs_a_stack(fused, original, dst):
    key = f"{DOWN}.absmax"
    rewrite(fused, lambda tensors: tensors.update({key: tensors[key].float()}))
    assert errors(check_checkpoint(fused)) == {("irregular-state", DOWN)}
    convert(fused, dst)
    assert contents(dst) == contents(original)


def test_an_adapter_trained_on_4_bit_experts_passes(original, src):
    with_lora(load(original), target_parameters=STACKS).save_pretrained(src)
    assert check_checkpoint(src).findings == []
