"""What is fused gives its own module's result, and all else is left alone."""

import copy
import pickle
import types

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.llama import modeling_llama as llama

import safeq
from safeq import blocks
from safeq.options import Options
from safeq.private.kernels import decorated, replaceable_functions
from tests.builders import relative_error
from tests.dedup.models import tiny
from tests.fuse.blocks import EXPERTS, as_on_a_gpu, assert_close, counted, dense_model, patch, step

KERNELS = "rms_norm", "rope", "gate"
SEEN = []


@pytest.fixture(autouse=True)
def fused_everywhere():
    with as_on_a_gpu():
        yield


def launches(model, stock=None):
    """Of each of `KERNELS`, in a step that agrees with `stock`'s."""
    with counted() as counts:
        found = step(model)
    if stock is not None:
        assert_close(found, stock)
    assert [counts[f"{name}_back"] for name in KERNELS] == [counts[name] for name in KERNELS]
    return tuple(counts[name] for name in KERNELS)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("llama", {}, (5, 2, 2)),
        ("mistral", {}, (5, 2, 2)),
        ("qwen3", {}, (9, 2, 2)),
        ("qwen3_moe", EXPERTS, (9, 2, 0)),
        ("gemma3_text", {}, (13, 2, 2)),  # an offset, transposed heads and GeGLU
        ("olmo2", {}, (9, 2, 2)),
        ("phi3", dict(partial_rotary_factor=0.5), (5, 2, 0)),
        ("gpt_oss", dict(num_local_experts=4, num_experts_per_tok=2), (5, 2, 0)),  # half tables
        ("cohere", {}, (0, 0, 2)),  # LayerNorm, and RoPE on neighbouring channels
        ("llama", dict(hidden_act="gelu"), (5, 2, 0)),
        ("llama", dict(hidden_act="gelu_new"), (5, 2, 2)),
    ],
)
def test_architectures(name, options, expected):
    model = dense_model(name, **options)
    stock = step(model)
    patch(model)
    assert launches(model, stock) == expected


def test_other_models_copies_and_unpatch():
    model, other = dense_model(), dense_model()
    stock, before = step(model), [set(vars(module)) for module in model.modules()]
    assert "Fused kernels" not in str(patch(model))  # on a CPU
    assert launches(other) == (0, 0, 0)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert launches(twin, stock) == (5, 2, 2)
    safeq.unpatch(model)
    assert [set(vars(module)) for module in model.modules()] == before
    assert launches(model, stock) == (0, 0, 0)
    patch(model, fuse=False)
    assert launches(model, stock) == (0, 0, 0)


class Clamping(llama.LlamaRMSNorm):
    def forward(self, x):
        x = x.clamp(-1000, 1000)
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, True) + self.variance_epsilon)


class EpsOutside(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, True).sqrt() + self.variance_epsilon)


class Logging(llama.LlamaRMSNorm):
    def forward(self, x):
        SEEN.append(x.shape)
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, True) + self.variance_epsilon)


class Limited(llama.LlamaMLP):
    def forward(self, x):
        gate, up = self.gate_proj(x), self.up_proj(x)
        up.clamp_(max=1e4)
        return self.down_proj(self.act_fn(gate) * up)


class Reordered(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x)))


class Noisy(llama.LlamaMLP):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(nn.functional.dropout(hidden) if self.training else hidden)


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        *((norm, (4, 2, 2)) for norm in (Clamping, EpsOutside, Logging)),
        (Limited, (5, 2, 1)),
        (Reordered, (5, 2, 2)),
    ],
)
def test_a_module_is_judged_by_what_it_does(cls, expected):
    model = dense_model()
    block = model.model.layers[0]
    (block.mlp if issubclass(cls, llama.LlamaMLP) else block.input_layernorm).__class__ = cls
    stock = step(model)
    SEEN.clear()
    patch(model)
    assert not SEEN
    assert launches(model, stock) == expected


def test_changes_after_patch_are_followed(monkeypatch):
    model = dense_model().eval()
    block = model.model.layers[0]
    block.mlp.__class__ = Noisy
    twin = copy.deepcopy(model)
    patch(model)
    assert launches(model) == (5, 2, 2)

    def after(change):
        for each in model, twin:
            change(each.model.layers)
        torch.manual_seed(0)
        stock = step(twin)
        torch.manual_seed(0)
        return launches(model, stock)

    assert after(lambda b: setattr(b[0].input_layernorm, "variance_epsilon", 0.5)) == (5, 2, 2)
    assert after(lambda b: b[0].mlp.train()) == (5, 2, 1)
    clipped = transformers.activations.ACT2FN["gelu_10"]
    assert after(lambda b: setattr(b[1].mlp, "act_fn", clipped)) == (5, 2, 0)
    assert after(lambda _: monkeypatch.setattr(llama, "rotate_half", torch.neg)) == (5, 0, 0)
    patched = llama.LlamaRMSNorm, "forward", EpsOutside.forward
    assert after(lambda _: monkeypatch.setattr(*patched)) == (0, 0, 0)


@pytest.mark.parametrize("first", [True, False])
def test_another_librarys_forward_is_left_alone(first):
    """Liger and Hub kernels bind theirs to the module, or to its own copy of a function."""
    model = dense_model()
    block, stock = model.model.layers[0], step(model)
    functions = list(replaceable_functions(block.self_attn))
    targets = [block.input_layernorm, block.mlp.act_fn, *functions]
    calls = []

    def forward(self, *args):
        calls.append(self)
        is_function = self in functions
        return rope(*args) if is_function else type(self).forward(self, *args)

    rope = decorated(llama.apply_rotary_pos_emb)
    if not first:
        patch(model)
    for module in targets:
        module.forward = types.MethodType(forward, module)
    if first:
        patch(model)
    assert launches(model, stock) == (4, 2 - len(functions), 1)
    safeq.unpatch(model)
    step(model)
    assert sorted(map(id, calls)) == sorted(map(id, 2 * targets))


def test_a_replaced_rope_function_is_called_and_never_tested(monkeypatch):
    model, rope, calls = dense_model(), llama.apply_rotary_pos_emb, []
    stock = step(model)
    patch(model)

    def spy(q, k, cos, sin):
        calls.append(q.shape)
        return rope(q, k, cos, sin)

    monkeypatch.setattr(llama, "apply_rotary_pos_emb", spy)
    assert launches(model, stock) == (5, 0, 2)
    assert calls == [(2, 4, 12, 16)] * 2


@pytest.mark.parametrize("first", [True, False])
def test_accelerates_hooks_stay_outside(first):
    model = dense_model()
    stock, block = step(model), model.model.layers[0]
    if not first:
        patch(model)
    for module in block.input_layernorm, block.self_attn, block.mlp, block.mlp.up_proj:
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    if first:
        patch(model)
    assert launches(model, stock) == (5, 2, 2)
    safeq.unpatch(model)
    assert launches(model, stock) == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_causal_architecture_keeps_its_results():
    fused = 0
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            with torch.device("meta"):
                assert tiny(name).num_parameters() < 3e6
            stock = step(model := tiny(name), shape=(2, 6))
        except Exception:  # the stock model does not run from a tiny config
            continue
        blocks.install(model, Options(dedup=False, graphs=False))
        with counted() as counts:
            found = step(model, shape=(2, 6))
        assert max(map(relative_error, found, stock)) < 2e-5, name
        fused += all(counts[kernel] for kernel in KERNELS)
    assert fused >= 30
