"""`safeq.check` finds what ruins a first step, and leaves no trace."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import safeq
from safeq.weights import signature
from tests.builders import Projection, quantized_layer, tiny_llama, token_batch, with_lora

BLOCK = "base_model.model.model.layers.1"


def places(report):
    return {finding.code: finding.where for finding in report.findings}


@pytest.fixture
def model(device):
    model = with_lora(tiny_llama("nf4_nested", device))
    safeq.patch(model)
    return model


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_sound_model_passes_and_nothing_changes(kind, patched, device):
    model = with_lora(tiny_llama(kind, device), lora_dropout=0.1).eval()
    if patched:
        safeq.patch(model)
    first, second = [p for p in model.parameters() if p.requires_grad][:2]
    first.grad = gradient = torch.ones_like(first)
    layer = model.get_submodule(f"{BLOCK}.mlp.up_proj")

    def state():
        random = torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()
        modes = [module.training for module in model.modules()]
        return modes, random.tolist(), signature(layer), getattr(layer.weight, "CB", 0) is None

    before = state()
    report = safeq.check(model, token_batch())
    assert report.ok and not set(places(report)) - {"data-parallel"}
    assert state() == before
    assert first.grad is gradient and (gradient == 1).all() and second.grad is None


def test_running_statistics_stay():
    class Normed(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).pow(3).mean()

    model = Normed(4)
    assert safeq.check(model, torch.randn(8, 4)).ok
    assert not model.running_mean.any() and model.num_batches_tracked == 0


def test_every_problem_is_reported_at_once(model):
    mlp = model.get_submodule(f"{BLOCK}.mlp")
    mlp.up_proj.weight.quant_state.state2 = None
    mlp.gate_proj.weight.quant_state.state2.absmax.data[0] = float("nan")
    mlp.down_proj.weight.quant_state.state2.absmax.data.mul_(0.9)
    report = safeq.check(model.requires_grad_(False), token_batch())
    assert {
        "missing-state": f"{BLOCK}.mlp.up_proj",
        "bad-scales": f"{BLOCK}.mlp.gate_proj",
        "edited-in-place": f"{BLOCK}.mlp.down_proj",
        "nothing-trainable": "",
    }.items() <= places(report).items()
    assert all(f.message in str(report) and f.fix in str(report) for f in report.findings)


def test_the_first_layer_that_is_not_finite_is_named(model):
    model.get_submodule(f"{BLOCK}.input_layernorm").weight.data[0] = float("inf")
    assert (
        places(safeq.check(model, token_batch()))["non-finite-loss"] == f"{BLOCK}.input_layernorm"
    )


def test_labels_that_are_all_masked(model):
    batch = token_batch()
    batch["labels"].fill_(-100)
    assert places(safeq.check(model, batch))["non-finite-loss"] == "labels"


def test_the_first_gradient_that_is_not_finite_is_named(model):
    def poison(module, inputs, output):
        output.register_hook(lambda gradient: gradient * float("nan"))

    model.get_submodule(f"{BLOCK}.self_attn.q_proj").register_forward_hook(poison)
    assert (
        f"{BLOCK}.self_attn.q_proj"
        in places(safeq.check(model, token_batch()))["non-finite-gradient"]
    )


def test_no_gradient_reaches_the_adapters(model):
    model.get_submodule("base_model.model.model.norm").register_forward_hook(
        lambda m, i, y: y.detach()
    )
    report = safeq.check(model, token_batch())
    assert "no-gradient" in places(report) and not report.ok


def test_a_step_that_raises_is_a_finding(model):
    assert "step-failed" in places(safeq.check(model, {}))


def test_a_quantized_layer_wrapped_as_a_plain_one(device):
    model = Projection(quantized_layer("nf4", device))
    model.is_loaded_in_4bit = False
    report = safeq.check(with_lora(model, target_modules=["proj"]))
    assert places(report)["wrapped-as-plain"] == "base_model.model.proj"


def test_every_code_is_documented():
    root = Path(__file__).parents[2]
    source = "".join(path.read_text() for path in (root / "safeq").rglob("*.py"))
    codes = set(re.findall(r'(?:Finding|fault)\(\s*"([a-z-]+)"', source))
    page = (root / "docs" / "errors.md").read_text()
    assert len(codes) > 15 and [code for code in codes if f"| `{code}` |" not in page] == []
