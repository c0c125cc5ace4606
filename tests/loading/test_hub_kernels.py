"""Models with transformers' Hub kernels, as online users get them. The Hub is a stand-in."""

import copy
import logging
from collections import Counter

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import hub_kernels

import safeq
from safeq import backends
from safeq.graphs import Graphs
from tests.builders import load_llama, quantization_config, relative_error, token_batch, with_lora
from tests.experts.models import dense_model, load, logits

kernels = pytest.importorskip("kernels")
CALLS = Counter()
# Kernels count their calls through it, since graphs refuse code that changes a global.
LOG = logging.Logger("kernels")
LOG.addFilter(lambda record: CALLS.update([record.msg]))


class Repository:
    """Gives a layer whose forward has the signature that `kernels` demands."""

    def __init__(self, layer):
        self.layer, self.layer_name = layer, layer.__name__

    def load(self):
        return self.layer


class Unreachable:
    def load(self):
        raise ValueError("could not verify publisher trust status")


class RMSNorm(nn.Module):
    def forward(self, hidden_states):
        LOG.info("RMSNorm")
        mean_square = hidden_states.square().mean(-1, keepdim=True)
        return hidden_states * self.weight / (mean_square + self.variance_epsilon).sqrt()


class SiLU(nn.Module):
    def forward(self, x):
        LOG.info("SiLU")
        return x * x.sigmoid()


class Rope(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        LOG.info("Rope")
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
        halves = (x.chunk(2, -1) for x in (q, k))
        turned = (torch.cat([-second, first], -1) for first, second in halves)
        return tuple(x * cos + other * sin for x, other in zip((q, k), turned, strict=True))


class DenseExperts(nn.Module):
    def forward(self, hidden_states):
        LOG.info("DenseExperts")
        return hidden_states


@pytest.fixture
def hub(monkeypatch):
    """The default kernels by name, on every device. A test may change them before it loads."""
    layers = {"RMSNorm": RMSNorm, "SiLU": SiLU, "rotary_pos_emb": Rope}
    repositories = {name: Repository(layer) for name, layer in layers.items()}

    def mapping():
        return {name: {"cpu": repo, "cuda": repo} for name, repo in repositories.items()}

    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(hub_kernels, "get_kernel_mapping_transformers", mapping)
    CALLS.clear()
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield repositories


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def step(model, device):
    model.zero_grad()
    model.train()(**token_batch(device), use_cache=False).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("asked", [{}, {"use_kernels": True}])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_load_keeps_the_kernels_in_training_and_evaluation(hub, kind, asked, tmp_path):
    folder = saved(dense_model(kind), tmp_path)
    expected = logits(load(folder, use_kernels=False))
    assert not CALLS
    model = load(folder, **asked)
    assert "set_use_kernels" not in vars(model)
    for training in False, True, False:
        CALLS.clear()
        assert relative_error(logits(model.train(training)), expected) < 1e-5
        assert CALLS["RMSNorm"] >= 5 and CALLS["Rope"] == 2
        assert CALLS["SiLU"] == 2 or kind == "qwen3_moe"


def test_load_works_offline_unless_kernels_are_asked_for(hub, tmp_path):
    folder = saved(dense_model("llama"), tmp_path)
    hub["SiLU"] = Unreachable()  # after RoPE's has been put in
    with pytest.warns(UserWarning, match="without transformers' Hub kernels.*publisher trust"):
        model = load(folder)
    assert torch.equal(logits(model.train()), logits(load(folder, use_kernels=False)))
    assert not CALLS and not model.use_kernels
    with pytest.raises(ValueError, match="publisher trust"):
        load(folder, use_kernels=True)


def test_a_kernel_for_dense_experts_stays_off_quantized_ones(hub, tmp_path, monkeypatch):
    dense = dense_model()
    folder = saved(dense, tmp_path)
    expected = logits(load(folder, use_kernels=False))
    monkeypatch.setattr(type(dense.model.layers[0].mlp), "kernel_layer_name", "MoE", raising=False)
    hub["MoE"] = Repository(DenseExperts)
    model = load(folder)
    for training in False, True:
        assert relative_error(logits(model.train(training)), expected) < 1e-5
    assert CALLS["RMSNorm"] and not CALLS["DenseExperts"]

    logits(load(folder, skip=["experts"]))
    assert CALLS["DenseExperts"] == 2
    with pytest.raises(ValueError, match="`use_kernels` chooses kernels for dense experts"):
        load(folder, use_kernels=True)


def test_an_adapter_on_mambas_projection_trains(hub, tmp_path):
    module = transformers.models.mamba.modeling_mamba

    def whole_mixer(self, xz, *weights, **options):
        LOG.info("whole mixer")

    whole_mixer.__signature__ = type(module.mamba_inner_fn).forward.__signature__
    hub["mamba_inner_fn"] = Repository(type("Mixer", (nn.Module,), {"forward": whole_mixer}))
    config = transformers.MambaConfig(vocab_size=128, hidden_size=64, num_hidden_layers=1)
    folder = saved(module.MambaForCausalLM(config), tmp_path)
    model = with_lora(load(folder), target_modules=["x_proj"])
    assert step(model, "cpu").count_nonzero() and model.use_kernels
    assert not CALLS["whole mixer"]
    logits(module.MambaForCausalLM.from_pretrained(folder).train())
    assert CALLS["whole mixer"] == 1


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_patch_trains_and_generates_beside_the_kernels(hub, graphs, device, tmp_path):
    folder = saved(dense_model("llama", intermediate_size=128), tmp_path)
    config = quantization_config("nf4", torch.float32)
    base = load_llama(folder, device, quantization_config=config, dtype=torch.float32)
    base.gradient_checkpointing_enable()
    model = with_lora(base, target_modules="all-linear", task_type="CAUSAL_LM")
    oracle = copy.deepcopy(model)
    oracle.get_base_model().use_kernels = False
    safeq.patch(oracle)
    prompt = dict(input_ids=token_batch(device)["input_ids"], max_new_tokens=6, min_new_tokens=6)
    gradients, tokens = step(oracle, device), oracle.eval().generate(**prompt)
    assert not CALLS

    report = safeq.patch(model, graphs=graphs)
    assert not report.findings and bool(Graphs.found_in(model)) == graphs
    with backends.record() as launched:
        for _ in range(4):
            assert relative_error(step(model, device), gradients) < 1e-4
    assert launched and CALLS.keys() == {"RMSNorm", "SiLU", "Rope"}
    CALLS.clear()
    step(model, device)
    assert bool(CALLS["Rope"]) != graphs, report  # a replay runs no Python
    CALLS.clear()
    assert torch.equal(model.eval().generate(**prompt), tokens)
    assert CALLS["Rope"] < 2 * 6 if graphs else CALLS["Rope"] == 2 * 6, report
