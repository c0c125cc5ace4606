"""Merging into published models, in memory and from disk."""

import pickle

import peft
import pytest
import torch
from safetensors.torch import load_file

import safeq
from safeq.checkpoints.check import check_checkpoint
from safeq.errors import CheckpointError
from safeq.merging.offline.command import merge_checkpoint
from safeq.weights import dequantize, int4, mxfp4, quantize_dense, quantize_nearest
from safeq.weights.quantize import grid_fit
from safeq.weights.rounding import requantize
from tests.builders import quantization_config, relative_error
from tests.checkpoints.saved import WEIGHTS
from tests.experts.models import logits
from tests.formats import published as layouts
from tests.formats.published import PACKED, stock, stock_dequantized
from tests.formats.test_files import settings
from tests.formats.test_training import adapted, kinds


def weak(model, **options):
    """Far below a step of the format, so that the nearest values would be the base's."""
    return adapted(model, lora_alpha=0.4, **options)


def share_kept(result, base, exact):
    """Of the change to the weights, summed over all of them."""
    moved, change = (
        torch.cat(
            [(state[key] - base[key]).flatten() for key in base if not exact[key].equal(base[key])]
        )
        for state in (result, exact)
    )
    return float(moved @ change / change.square().sum())


def assert_same_files(first, second):
    ours, theirs = load_file(first / WEIGHTS), load_file(second / WEIGHTS)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert ours[key].dtype == tensor.dtype and torch.equal(ours[key], tensor), key


@pytest.mark.parametrize("case", PACKED)
def test_a_dense_merge_is_pefts(case, published, tmp_path):
    checkpoint = published(case)
    model = adapted(checkpoint.load())
    model.save_pretrained(tmp_path / "adapter")
    merged = safeq.merge(model)
    assert b"safeq." not in pickle.dumps(merged)  # no layer, hook or config of safeq's is left
    merged.save_pretrained(tmp_path / "live")
    found = stock(tmp_path / "live").state_dict()
    for key, expected in adapted(checkpoint.oracle()).merge_and_unload().state_dict().items():
        torch.testing.assert_close(found[key], expected, rtol=0, atol=1e-7)
    merge_checkpoint(checkpoint.folder, tmp_path / "adapter", tmp_path / "disk")
    assert_same_files(tmp_path / "disk", tmp_path / "live")


@pytest.mark.parametrize("case", [*PACKED, "int4 block"])
def test_a_quantized_merge_keeps_the_adapter_in_the_published_layout(case, published, tmp_path):
    checkpoint, live, disk = published(case), tmp_path / "live", tmp_path / "disk"
    options = dict(target_modules="all-linear") if case == "int4" else {}
    model = weak(checkpoint.load(), **options)
    model.save_pretrained(tmp_path / "adapter")
    merged = safeq.merge(model, quantized=True)
    merged.save_pretrained(live)

    before, after = (load_file(folder / WEIGHTS) for folder in (checkpoint.folder, live))
    outlines = [{k: (t.shape, t.dtype) for k, t in each.items()} for each in (before, after)]
    assert outlines[0] == outlines[1] and settings(live) == settings(checkpoint.folder)
    assert not check_checkpoint(live).findings
    again = safeq.load(live, device_map="cpu")
    assert torch.equal(logits(again), logits(merged))

    base, result = checkpoint.oracle().state_dict(), again.dequantize().state_dict()
    exact = weak(checkpoint.oracle(), **options).merge_and_unload().state_dict()
    assert share_kept(result, base, exact) == pytest.approx(1, abs=0.1)

    outcome = merge_checkpoint(checkpoint.folder, tmp_path / "adapter", disk, quantized=True)
    assert_same_files(disk, live)
    assert settings(disk) == settings(live) and outcome.kept == pytest.approx(1, abs=0.1)
    assert "needs-safeq-load" not in {finding.code for finding in outcome.findings}

    if case == "int4 block":
        return
    if case != "mxfp4":
        pytest.importorskip("compressed_tensors", minversion="0.21")
    for key, found in stock_dequantized(disk).state_dict().items():
        narrow = case == "int4" and key.endswith("proj.weight")
        assert torch.equal(found, result[key].bfloat16().float() if narrow else result[key]), key


@pytest.mark.parametrize("kind", ["mxfp4", "int4"])
def test_quantizing_a_dense_merge_to_nf4_keeps_the_adapter(kind):
    """Its values lie beside the other format's, so their nearest codes are mostly the base's."""
    floats = 0.02 * torch.randn(1024, 1024)
    base = (
        layouts.mxfp4("", floats[None])[1][0]
        if kind == "mxfp4"
        else layouts.int4("", floats, 128)[1]
    )
    change = 5e-5 * torch.randn(1024, 1024)
    merged = (base + change).contiguous()

    def kept(quantize):
        result = dequantize(
            quantize([merged], merged.shape, "nf4", False, merged.dtype), floats.dtype
        )
        return float(((result - base) * change).sum() / change.square().sum())

    assert kept(quantize_dense) == pytest.approx(1, abs=0.2)
    assert kept(quantize_nearest) < 0.75
    for unchanged in floats, base.contiguous():
        assert not grid_fit([unchanged], "nf4").erased


def random_weight(kind):
    matrix = 0.02 * torch.randn(512, 512)
    if kind == "mxfp4":
        return mxfp4.read(*layouts.mxfp4("", matrix[None])[0].values())
    packed, scales, shape = layouts.int4("", matrix, 128, torch.bfloat16)[0].values()
    return int4.read(packed, scales * (torch.rand_like(scales) - 0.5).sign(), shape)


@pytest.mark.parametrize("kind", ["mxfp4", "int4"])
def test_rounding_has_no_bias_even_at_the_ends_of_the_range(kind):
    weight = random_weight(kind)
    before = dequantize(weight, torch.float32)
    assert torch.equal(dequantize(requantize(weight, lambda *_: None), torch.float32), before)

    result = requantize(weight, lambda _, values: values.mul_(1.03))
    saved = (
        mxfp4.read(*mxfp4.write(result, 1)) if kind == "mxfp4" else int4.read(*int4.write(result))
    )
    after = dequantize(saved, torch.float32)
    assert torch.equal(after, dequantize(result, torch.float32))
    blocks, moved = (t.view(-1, weight.format.blocksize) for t in (before, after - before))
    largest = blocks.abs() == blocks.abs().amax(1, keepdim=True)
    for part in largest, ~largest:
        growth = moved[part] @ blocks[part] / blocks[part].square().sum()
        assert float(growth) == pytest.approx(0.03, rel=0.15)


def test_merging_in_place_is_exact_and_undone(published):
    model = adapted(published("mxfp4").load())
    before, packed = logits(model), {k: t.clone() for k, t in model.state_dict().items()}
    model.merge_adapter()
    assert relative_error(logits(model), before) < 1e-5
    model.unmerge_adapter()
    assert all(torch.equal(tensor, packed[key]) for key, tensor in model.state_dict().items())


def test_a_layer_that_was_trained_in_full_is_saved_as_ignored(published, tmp_path):
    checkpoint, live, disk = published("int4"), tmp_path / "live", tmp_path / "disk"
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["1.mlp.up_proj"])
    model = peft.get_peft_model(checkpoint.load(), config)
    model.save_pretrained(tmp_path / "adapter")
    safeq.merge(model, quantized=True).save_pretrained(live)
    merge_checkpoint(checkpoint.folder, tmp_path / "adapter", disk, quantized=True)
    assert_same_files(disk, live)
    assert settings(disk) == settings(live)
    assert settings(live)["ignore"] == ["lm_head", "model.layers.1.mlp.up_proj"]
    assert len(kinds(safeq.load(live))) == 13


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("case", ["mxfp4", "fp8", "fp8 experts"])
def test_layers_that_were_quantized_on_loading(case, quantized, published, tmp_path):
    checkpoint, live, disk = published(case), tmp_path / "live", tmp_path / "disk"
    config = quantization_config("nf4", torch.float32)
    model = adapted(checkpoint.load(quantization_config=config))
    model.save_pretrained(tmp_path / "adapter")
    safeq.merge(model, quantized=quantized).save_pretrained(live)
    merge_checkpoint(
        checkpoint.folder, tmp_path / "adapter", disk, quantized=quantized, trained_on="nf4"
    )
    assert_same_files(disk, live)


def test_an_adapter_on_fp8_as_it_is_dequantized(published, tmp_path):
    checkpoint, adapter = published("fp8"), tmp_path / "adapter"
    adapted(checkpoint.oracle()).save_pretrained(adapter)
    for name in "folder", "dense":
        merge_checkpoint(getattr(checkpoint, name), adapter, tmp_path / name)
    assert_same_files(tmp_path / "folder", tmp_path / "dense")
    with pytest.raises(CheckpointError, match="is in FP8, so --quantized needs --trained-on"):
        merge_checkpoint(checkpoint.folder, adapter, tmp_path / "never", quantized=True)
