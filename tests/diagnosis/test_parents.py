"""Parents that read a layer's weight, or go around the layer."""

import types

import bitsandbytes as bnb
import pytest
import torch
import transformers
from torch import nn

import safeq
from safeq.diagnosis.parents import must_stay_dense
from tests.builders import (
    TINY_SIZES,
    Projection,
    exact_weight,
    quantization_config,
    quantized_layer,
    relative_error,
    token_batch,
    with_lora,
)

both_kinds = pytest.mark.parametrize("kind", ["nf4_nested", "int8"])


class Reads(Projection):
    def forward(self, x):
        return self.multiply(x).square().mean()

    def multiply(self, x):
        return x @ self.proj.weight.to(x.dtype).T


class Inherits(Reads):
    def forward(self, x):
        return super().forward(x) + 0


class Casts(Projection):
    def forward(self, x):
        return self.proj(x.to(self.proj.weight.dtype)).square().mean()


class ReadsIfTold(Reads):
    slow = False

    def forward(self, x):
        if self.slow and x.dim() > 1:
            return self.multiply(x).square().mean()
        return self.proj(x.to(self.proj.weight.device)).square().mean()


def product(layer, x):
    return x @ layer.weight.to(x.dtype).T


class ReadsElsewhere(Projection):
    def forward(self, x):
        return product(self.proj, x).square().mean()


class Decodes(Projection):
    def forward(self, x):
        dense = bnb.functional.dequantize_4bit(self.proj.weight.data, self.proj.weight.quant_state)
        return (x @ dense.T).square().mean()


class CallsTheBase(Projection):
    def forward(self, x):
        return self.proj.base_layer(x).square().mean()


def build(cls, kind, device):
    return cls(quantized_layer(kind, device, dtype=torch.float32))


def found(report):
    return {(f.code, f.severity) for f in report.findings if f.code != "nothing-trainable"}


@pytest.fixture
def x(device):
    return torch.randn(4, 128, device=device)


@both_kinds
@pytest.mark.parametrize("cls", [Reads, Inherits, Casts, "a forward of the instance's"])
def test_a_weight_that_is_always_read_is_decoded(cls, kind, x, device):
    model = build(Projection if isinstance(cls, str) else cls, kind, device)
    if isinstance(cls, str):
        model.forward = types.MethodType(Casts.forward, model)
    exact = (x.double() @ exact_weight(model.proj).T).square().mean()
    assert found(safeq.check(model)) == {("weight-read", "error")}
    assert found(safeq.patch(model)) == {("weight-read", "repaired")}
    assert relative_error(model(x), exact) < 1e-6
    assert not found(safeq.check(model, x))


@both_kinds
def test_a_read_on_some_paths_is_judged_by_the_settings_and_the_step(kind, x, device):
    model = build(ReadsIfTold, kind, device)
    assert not found(safeq.patch(model)) and not found(safeq.check(model, x))
    model.slow = True
    assert found(safeq.patch(model)) == {("weight-read", "warning")}
    assert found(safeq.check(model, x)) - {("step-failed", "error")} == {("weight-read", "error")}


@both_kinds
def test_a_read_that_only_the_step_shows(kind, x, device):
    report = safeq.check(build(ReadsElsewhere, kind, device), x)
    (finding,) = [f for f in report.findings if f.code == "weight-read"]
    assert finding.where == "proj" and "ReadsElsewhere" in finding.message


def test_a_parent_that_decodes_the_weight_is_sound(x, device):
    model = build(Decodes, "nf4", device)
    assert not found(safeq.patch(model)) and not found(safeq.check(model, x))


@pytest.mark.parametrize("cls", [Reads, Decodes, CallsTheBase])
def test_an_adapter_that_is_bypassed(cls, x, device):
    report = safeq.check(with_lora(build(cls, "nf4", device), target_modules=["proj"]), x)
    places = [f.where for f in report.findings if f.code == "adapter-bypassed"]
    assert places == ["base_model.model.proj"]


@both_kinds
def test_mamba_runs_and_reloads_in_stock(kind, device, tmp_path):
    config = transformers.MambaConfig(vocab_size=128, hidden_size=64, num_hidden_layers=1)
    dense, batch = transformers.MambaForCausalLM(config).to(device).eval(), token_batch(device)
    dense.save_pretrained(tmp_path / "dense")
    load = transformers.MambaForCausalLM.from_pretrained
    options = dict(quantization_config=quantization_config(kind, torch.float32), device_map=device)
    model = load(tmp_path / "dense", **options)
    repairs = [f.where for f in safeq.patch(model).findings if f.severity == "repaired"]
    assert repairs == ["backbone.layers.0.mixer.dt_proj"]
    assert relative_error(model(**batch).logits, dense(**batch).logits) < 0.2  # NF4's own error
    model.save_pretrained(tmp_path / "quantized")
    again = load(tmp_path / "quantized", device_map=device)
    assert type(again.backbone.layers[0].mixer.dt_proj) is nn.Linear
    assert not [f for f in safeq.patch(again).findings if f.severity != "warning"]
    assert torch.equal(again(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize(
    ("architecture", "settings", "expected"),
    [
        ("llama", {}, set()),
        ("llama", dict(tie_word_embeddings=True), {"lm_head"}),
        ("bloom", {}, {"lm_head"}),
        (
            "bloom",
            dict(pretraining_tp=2, slow_but_exact=True),
            {"lm_head", "dense", "dense_4h_to_h"},
        ),
        ("mamba", {}, {"lm_head", "x_proj", "dt_proj", "out_proj"}),
    ],
)
def test_what_must_stay_dense_is_known_on_the_meta_device(architecture, settings, expected):
    config = transformers.AutoConfig.for_model(architecture, **TINY_SIZES | settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert {name.rpartition(".")[2] for name in must_stay_dense(model)} == expected
