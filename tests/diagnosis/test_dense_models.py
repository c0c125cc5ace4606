"""16-bit LoRA: a model without quantized layers gets the options and a report."""

import copy
import warnings

import pytest
import torch
import transformers

import safeq
from safeq import blocks
from safeq.options import Options
from tests.builders import TINY_SIZES, quantization_config, token_batch, with_lora
from tests.diagnosis.setups import findings


def dense_llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY_SIZES, **settings))


@pytest.mark.parametrize("patch_first", [False, True])
def test_it_gets_its_options_and_no_alarm(patch_first, device):
    base = dense_llama().to(device)
    torch.manual_seed(1)
    stock = with_lora(copy.deepcopy(base))
    torch.manual_seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = base if patch_first else with_lora(base)
        report = safeq.patch(model, memory=0.5)
        model = with_lora(model) if patch_first else model
    assert blocks.options_of(model) == Options(memory=0.5)
    assert not report.findings and "no bitsandbytes layers" in str(report)
    for each in model, stock:
        each.gradient_checkpointing_enable()
        each.train()(**token_batch(device)).loss.backward()
    assert "in the last step" in str(report)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert not findings(model) and not findings(model, token_batch())
    safeq.unpatch(model)
    assert not blocks.wrappers_in(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


def test_a_config_that_asks_for_quantization_in_vain():
    model = dense_llama(quantization_config=quantization_config("nf4"))
    with pytest.warns(UserWarning, match="config asks for quantization"):
        safeq.patch(model)
    assert set(findings(with_lora(model))) == {"not-quantized"}
