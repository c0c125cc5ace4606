"""`patch(model, matmul=...)` on whole models."""

import copy
import pickle

import peft
import pytest
import torch

import safeq
from safeq import backends
from safeq.graphs.key import linear_key
from tests.builders import relative_error, tiny_llama, token_batch, with_lora

IN_INT8 = ("matmul_int8", "torch")


def step(model):
    """The logits, the gradients, and how many products ran in int8."""
    model.zero_grad()
    torch.manual_seed(1)
    with backends.record() as launched:
        output = model.train()(**token_batch(), use_cache=False)
        output.loss.backward()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    return output.logits, gradients, launched.count(IN_INT8)


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_each_option_takes_its_products_and_patch_takes_it_back(kind):
    model = with_lora(tiny_llama(kind), target_modules="all-linear", lora_dropout=0.1)
    safeq.patch(model)
    logits, gradients, count = step(model)
    assert count == 0

    report = safeq.patch(model, matmul="int8-backward")
    same, near, count = step(model)
    assert count == 14 - 3  # the first block's q, k and v have an input that needs no gradient
    assert torch.equal(same, logits) and 0 < relative_error(near, gradients) < 0.03
    assert "matmul='int8-backward': the backward product of 14 linear layers" in str(report)

    safeq.patch(model, matmul="int8")
    other, near, count = step(model)
    assert count == 14 + 11 and all("torch in int8" in route for route in report.routes)
    assert 0 < relative_error(other, logits) < 0.03 and relative_error(near, gradients) < 0.06

    safeq.patch(model)
    assert torch.equal(step(model)[1], gradients) and "matmul" not in str(report)


def test_it_outlasts_peft_copies_and_pickles_but_not_unpatch():
    model = tiny_llama()
    safeq.patch(model, matmul="int8")
    model = with_lora(model, target_modules=["up_proj"])
    logits, _, count = step(model)
    assert count > 14
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(step(twin)[0], logits)
    safeq.unpatch(model)
    assert not any("matmul" in vars(module) for module in model.modules())


def test_checkpointing_recomputes_the_same_bits():
    model = with_lora(tiny_llama(), target_modules="all-linear", lora_dropout=0.1)
    model.enable_input_require_grads()
    safeq.patch(model, matmul="int8")
    _, gradients, count = step(model)
    model.gradient_checkpointing_enable()
    _, recomputed, more = step(model)
    assert torch.equal(recomputed, gradients) and more > count


def test_a_new_adapter_equals_none():
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules="all-linear"))
    safeq.patch(model, matmul="int8")
    with backends.record() as launched, model.disable_adapter():
        without = model(**token_batch()).logits
    assert IN_INT8 in launched and torch.equal(model(**token_batch()).logits, without)


def test_a_graph_goes_stale_with_the_option():
    model = tiny_llama()
    layer, keys = model.model.layers[0].mlp.up_proj, set()
    for matmul in (None, "int8-backward", "int8"):
        safeq.patch(model, matmul=matmul)
        keys.add(linear_key(layer)[1:])
    assert len(keys) == 3


@pytest.mark.parametrize("matmul", ["fp8", "int8_backward", True, torch.int8, ["int8"]], ids=str)
def test_another_value_is_refused_before_anything_changes(matmul):
    model = tiny_llama()
    with pytest.raises(ValueError, match='matmul must be None, "int8-backward" or "int8"'):
        safeq.patch(model, matmul=matmul)
    assert not any(isinstance(module, safeq.nn.QuantizedLinear) for module in model.modules())
