"""Layers with one input share a launch, and the model is otherwise as it was."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from torch import nn

import safeq
from safeq.backends import dispatcher
from safeq.fuse import parents
from tests import builders
from tests.fuse.blocks import assert_close, counted, dense_model, lora_llama, patch, step

NO_KERNELS = dispatcher.availability(torch.device("cpu"))["cpu"]
with_cpu_kernels = pytest.mark.skipif(bool(NO_KERNELS), reason=str(NO_KERNELS))


@pytest.fixture
def shared(monkeypatch):
    """The number of layers in each shared call that was not refused."""
    sizes = []

    def counting(function, size):
        def call(*args):
            result = function(*args)
            sizes.extend([] if isinstance(result, str) else [size(args[0])])
            return result

        monkeypatch.setattr(parents, function.__name__, call)

    counting(parents.shared_outputs, len)
    counting(parents.gated_output, lambda _: 2)
    return sizes


def in_float64(model):
    """peft's own layers, on the dequantized weights."""
    exact = copy.deepcopy(model)
    for layer in [m for m in exact.modules() if m._modules]:
        for name, base in layer._modules.items():
            if isinstance(base, bnb.nn.Linear4bit):
                dense = nn.Linear(base.in_features, base.out_features, bias=False)
                dense.weight = nn.Parameter(builders.exact_weight(base), requires_grad=False)
                layer._modules[name] = dense
    return exact.cpu().double()


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_a_step_is_as_accurate_as_stocks(shared, targets):
    model = lora_llama(targets=targets)
    stock, exact = step(model), step(in_float64(model))
    report = patch(model)
    shared.clear()
    for ours, theirs, truth in zip(step(model), stock, exact, strict=True):
        assert builders.relative_error(ours, truth) <= 1.5 * builders.relative_error(theirs, truth)
    assert shared == [3, 2, 3, 2]
    assert NO_KERNELS or "Launches are shared within 4 groups" in str(report)


def test_peft_may_come_after_patch_and_a_merge_after_that(shared):
    model = builders.tiny_llama("nf4", dtype=torch.float32)
    keys = set(model.state_dict())
    patch(model)
    assert set(model.state_dict()) == keys
    model = builders.with_lora(model, target_modules="all-linear")
    shared.clear()
    adapted = step(model)[0]
    assert shared == [3, 2, 3, 2]
    with torch.no_grad():
        assert_close([safeq.merge(model)(builders.token_batch()["input_ids"]).logits], [adapted])


@with_cpu_kernels
def test_a_hooked_layer_is_called_and_the_report_says_so(shared):
    model = lora_llama(dtype=torch.float32)
    twin = copy.deepcopy(model)
    report, _ = patch(model), patch(twin, fuse=False)
    for each in model, twin:
        attention = each.base_model.model.model.layers[0].self_attn
        attention.k_proj.register_forward_pre_hook(lambda _, args: (2 * args[0],))
    shared.clear()
    assert_close(step(model), step(twin))
    assert shared == [2, 3, 2]
    assert "1 group of layers with one input, because a layer is hooked" in str(report)


def test_a_recomputation_stops_before_the_last_matmul(shared):
    model = lora_llama(num_hidden_layers=1).train()
    patch(model)
    model.gradient_checkpointing_enable(dict(use_reentrant=False))
    down, calls = model.base_model.model.model.layers[0].mlp.down_proj, []
    down.register_forward_pre_hook(lambda *_: calls.append("began"))
    down.register_forward_hook(lambda *_: calls.append("ended"))
    shared.clear()
    step(model)
    assert (shared, calls) == ([3, 2, 3, 2], ["began", "ended", "began"])


@with_cpu_kernels
def test_a_token_on_a_cpu_takes_four_matmuls_a_block():
    model, ids = lora_llama().eval(), builders.token_batch(shape=(2, 1))["input_ids"]
    with torch.no_grad():
        stock, exact = model(ids).logits, in_float64(model)(ids).logits
        patch(model)
        with counted("cpu") as counts:
            ours = model(ids).logits
    assert counts == dict(matmul=8, rms_norm=5, rope=2)
    assert builders.relative_error(ours, exact) <= 1.5 * builders.relative_error(stock, exact)


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("qwen3", [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]),
        ("gemma3_text", [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]),
        ("phi3", []),
    ],
)
def test_siblings_are_found(name, groups):
    block = dense_model(name, num_hidden_layers=1).model.layers[0]
    assert [g for m in block.children() for g in parents.FusedParent(m, {}).groups] == groups


class Editing(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(2, 2) for _ in range(4))

    def forward(self, x, other):
        first = self.a(x)
        x.mul_(2)
        return first + self.b(x) + self.c(other) + self.d(x)


def test_an_edited_input_is_another_input():
    assert parents.FusedParent(Editing(), {}).groups == [("b", "d")]
