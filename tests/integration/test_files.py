"""What a patched model saves is what a stock one saves, and each loads the other's files."""

import peft
import pytest
import torch

import safeq
from tests.builders import load_llama, tiny_llama, token_batch, with_lora
from tests.layers.paths import operations

KINDS = ["nf4", "nf4_nested", "fp4", "nf4_bf16store", "int8"]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", KINDS)
def test_saved_files_are_identical_to_stock(device, kind, tmp_path):
    model, batch = tiny_llama(kind, device), token_batch(device)
    model.save_pretrained(tmp_path / "stock")
    safeq.patch(model)
    logits = model(**batch).logits
    model.save_pretrained(tmp_path / "patched")
    assert files(tmp_path / "patched") == files(tmp_path / "stock")

    loaded = load_llama(tmp_path / "patched", device)
    assert safeq.patch(loaded).findings == []
    with operations() as seen:
        assert torch.equal(loaded(**batch).logits, logits)
    assert seen == ["base"] * 14


@pytest.mark.parametrize("kind", KINDS)
def test_state_dict_and_adapter_files_are_unchanged(device, kind, tmp_path):
    model = with_lora(tiny_llama(kind, device), modules_to_save=["lm_head"])
    model.save_pretrained(tmp_path / "stock")
    stock = model.state_dict()
    safeq.patch(model)
    model(**token_batch(device))
    model.save_pretrained(tmp_path / "patched")
    assert list(model.state_dict()) == list(stock)
    assert files(tmp_path / "patched") == files(tmp_path / "stock")


@pytest.mark.parametrize("loader", ["peft", "transformers"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_loaded_adapters_are_fused_and_merge(device, loader, patch_first, tmp_path):
    stock, batch = with_lora(tiny_llama("nf4", device, dtype=torch.float32)), token_batch(device)
    stock.save_pretrained(tmp_path / "adapter")
    logits = stock(**batch).logits

    model = tiny_llama("nf4", device, dtype=torch.float32)
    if patch_first:
        safeq.patch(model)
    if loader == "peft":
        model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    else:
        model.load_adapter(str(tmp_path / "adapter"))
    if not patch_first:
        safeq.patch(model)
    with operations() as seen:
        torch.testing.assert_close(model(**batch).logits, logits)
    assert seen.count("fused") == 4

    safeq.merge(model).save_pretrained(tmp_path / "dense")
    torch.testing.assert_close(load_llama(tmp_path / "dense", device)(**batch).logits, logits)
