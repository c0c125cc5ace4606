"""Parents that read a layer's weight, or go around the layer."""

import copy
import pickle
import re
import types
from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
import transformers
from torch import nn

import safeq
from safeq.diagnosis.parents import USES, must_stay_dense
from tests.builders import (
    TINY_SIZES,
    Projection,
    exact_weight,
    load_llama,
    quantization_config,
    quantized_layer,
    relative_error,
    tiny_llama,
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


class Mentions(Projection):
    def forward(self, x):
        y = self.proj(x.to(self.proj.weight.device))
        return (y + self.proj.weight.new_zeros(1, dtype=x.dtype)).square().mean()


class AsksForTheDtype(Projection):
    def forward(self, x):
        dtype = self.proj.weight.dtype
        return self.proj(x.to(dtype) if dtype.is_floating_point else x).square().mean()


class ReadsInTraining(Reads):
    def forward(self, x):
        return (self.multiply(x) if self.training else self.proj(x)).square().mean()


class ReadsTwo(Reads):
    def forward(self, x):
        return (self.multiply(x) + x @ self.second.weight.T.float()).square().mean()


def build(cls, kind, device):
    return cls(quantized_layer(kind, device, dtype=torch.float32))


def found(report):
    return {(f.code, f.severity) for f in report.findings if f.code != "nothing-trainable"}


@pytest.fixture
def x(device):
    return torch.randn(4, 128, device=device)


def exact_loss(model, x):
    return (x.double() @ exact_weight(model.proj).T).square().mean()


@both_kinds
@pytest.mark.parametrize(
    "cls", [Reads, Inherits, Casts, ReadsElsewhere, ReadsInTraining, "a forward of the instance's"]
)
def test_a_weight_that_is_really_read_is_dequantized_on_the_first_call(cls, kind, x, device):
    model = build(Projection if isinstance(cls, str) else cls, kind, device)
    if isinstance(cls, str):
        model.forward = types.MethodType(Casts.forward, model)
    exact = exact_loss(model, x)
    (finding,) = [f for f in safeq.check(model, x).findings if f.code == "weight-read"]
    assert (finding.where, finding.severity) == ("proj", "error")
    assert type(model).__name__ in finding.message

    report = safeq.patch(model)
    assert not found(report) and not found(safeq.check(model, x)) - {("no-gradient", "error")}
    assert not model.proj.weight.is_floating_point()  # nothing has run yet, but for the trial
    twin = copy.deepcopy(model)
    for each in model.eval(), model.train(), twin:
        assert relative_error(each(x), exact) < 1e-6
    assert found(report) == {("weight-read", "repaired")} and not model._forward_pre_hooks


@both_kinds
@pytest.mark.parametrize("cls", [Mentions, AsksForTheDtype])
def test_a_mention_changes_nothing(cls, kind, x, device):
    model = build(cls, kind, device)
    exact, report = exact_loss(model, x), safeq.patch(model)
    assert not found(safeq.check(model, x))
    assert relative_error(model(x), exact) < 1e-5
    assert not model.proj.weight.is_floating_point() and not found(report)


def test_a_read_behind_one_that_fails(x, device):
    model = build(ReadsTwo, "nf4", device)
    model.second = quantized_layer("nf4", device, dtype=torch.float32, seed=1)
    exact = (x.double() @ (exact_weight(model.proj) + exact_weight(model.second)).T).square().mean()
    safeq.patch(model)
    assert relative_error(model(x), exact) < 1e-6


@both_kinds
def test_a_read_on_a_path_that_the_first_call_left_out_is_found_by_a_step(kind, x, device):
    model = build(ReadsIfTold, kind, device)
    safeq.patch(model)
    model(x)
    model.slow = True
    assert found(safeq.check(model, x)) - {("step-failed", "error")} == {("weight-read", "error")}


class ReadsLater(Projection):
    read = None

    def forward(self, x):
        if self.read:
            return LATE_READS[self.read](x, self.proj.weight)
        return self.proj(x).square().mean()


LATE_READS = {
    "a cast": lambda x, w: x @ w.to(x.dtype).T,
    "a view": lambda x, w: x.sum() * w.data.T.contiguous().float().norm(),
    "a move": lambda x, w: x.sum() * w.to(x.device).float().mean(),
    "slices": lambda x, w: x.sum() * torch.split(w, 2)[0].float().mean(),
    "a product that torch refuses": lambda x, w: nn.functional.linear(x, w),
    "promotion": lambda x, w: x.sum() * w,
}


@both_kinds
@pytest.mark.parametrize("read", LATE_READS)
def test_a_read_on_a_path_that_the_first_call_left_out_is_an_error(read, kind, x, device):
    model = build(ReadsLater, kind, device)
    exact = exact_loss(model, x)
    safeq.patch(model)
    model(x)
    for each in model, copy.deepcopy(model), model.to(device):
        each.read = read
        with pytest.raises(RuntimeError, match=r"ReadsLater\.forward .* \.weight of proj .*skip"):
            each(x)
        each.read = None
        assert relative_error(each(x), exact) < 1e-5 and not each._forward_pre_hooks


@both_kinds
def test_a_late_read_in_compiled_code_is_an_error(kind, x, device):
    safeq.patch(model := build(ReadsLater, kind, device))
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    model.read = "a cast"
    with pytest.raises(RuntimeError, match=r"\.weight of proj"):
        compiled(x)


@both_kinds
def test_a_late_cast_to_the_weights_dtype_is_an_error(kind, x, device):
    class CastsLater(Projection):
        def forward(self, x, cast=False):
            return self.proj(x.to(self.proj.weight.dtype) if cast else x)

    safeq.patch(model := build(CastsLater, kind, device))
    model(x)
    with pytest.raises(TypeError, match="int8"):
        model(x, cast=True)


@both_kinds
def test_only_the_parent_is_kept_from_the_packed_bytes(kind, x, device):
    model = with_lora(build(Mentions, kind, device), target_modules=["proj"])
    layer = model.base_model.model.proj.base_layer
    stock_class = type(layer.weight)
    safeq.patch(model)
    first = model(x)
    assert type(layer.weight) is not stock_class and isinstance(layer.weight, stock_class)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    loss = compiled(x)
    assert relative_error(loss, first) < 1e-5
    loss.backward()
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), first)
    assert all(type(tensor) is torch.Tensor for tensor in model.state_dict().values())
    layer.register_forward_hook(lambda module, *_: module.weight.float().norm() and None)
    assert relative_error(model(x), first) < 1e-5 and layer.weight.float().any()
    safeq.unpatch(model)
    assert type(layer.weight) is stock_class


def test_the_rehearsal_leaves_no_trace(x, device):
    class Stateful(Mentions):
        def forward(self, x, history):
            self.calls += 1
            history.append(x.mul_(2))
            return super().forward(nn.functional.dropout(x, 0.5))

    losses = []
    for patched in False, True:
        model = build(Stateful, "nf4", device)
        model.calls, history = 0, [x.clone().requires_grad_() * 2]
        if patched:
            safeq.patch(model)
            assert model._forward_pre_hooks
        torch.manual_seed(0)
        losses.append(model(x.clone(), history=history))
        assert model.calls == 1 and len(history) == 2
    assert relative_error(*losses) < 1e-5


def test_an_adapter_trains_in_a_first_call_under_autocast(x, device):
    model = with_lora(build(Mentions, "nf4", device), target_modules=["proj"])
    safeq.patch(model)
    model.base_model.model.proj.base_layer.register_forward_hook(lambda *_: None)  # peft's forward
    with torch.autocast(device.type, torch.bfloat16):
        model(x).backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("patched_first", [False, True])
def test_a_parent_that_peft_calls_past_its_hooks(patched_first, x, device):
    model = build(Reads, "int8", device)
    exact = exact_loss(model, x)
    if patched_first:
        safeq.patch(model)
    model = with_lora(model, target_modules=["proj"])
    if not patched_first:
        safeq.patch(model)
    assert relative_error(model(x), exact) < 1e-6
    assert ("adapter-bypassed", "error") in found(safeq.check(model))
    with pytest.raises(ValueError, match=r"Reads uses its \.weight"):
        safeq.merge(model)


def test_a_read_that_cannot_be_repaired_is_an_error_every_time(x, device):
    model = with_lora(build(Reads, "int8", device), target_modules=["proj"])
    safeq.patch(model)
    model.merge_adapter()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"Reads uses the \.weight of proj"):
            model(x)


def test_unpatch_takes_the_hook_off(device):
    safeq.patch(model := build(Mentions, "nf4", device))
    safeq.unpatch(model)
    assert b"safeq" not in pickle.dumps(model)


def test_a_compiled_parent_is_rehearsed_too(x, device):
    model = build(Reads, "int8", device)
    exact = exact_loss(model, x)
    safeq.patch(model)
    assert relative_error(torch.compile(model, backend="eager")(x), exact) < 1e-6


def test_a_late_repair_reaches_the_saved_config(device, tmp_path):
    def forward(self, x):
        return nn.functional.linear(self.up_proj(x), self.down_proj.weight)

    model = tiny_llama("nf4", device, dtype=torch.float32)
    model.model.layers[1].mlp.forward = types.MethodType(forward, model.model.layers[1].mlp)
    safeq.patch(model)
    assert safeq.check(model, token_batch(device)).ok
    assert model.config.quantization_config.llm_int8_skip_modules is None
    model(**token_batch(device))
    model.save_pretrained(tmp_path)
    mlp = load_llama(tmp_path, device).model.layers[1].mlp
    assert type(mlp.down_proj) is nn.Linear and type(mlp.up_proj) is bnb.nn.Linear4bit


@pytest.mark.slow
def test_the_table_has_every_class_of_transformers_that_takes_a_linear_layers_weight():
    """Any other that is listed here was read, and is safe on quantized layers."""
    safe = re.compile(
        r"FlashAttention2$|HunYuanMoEV1Gate|InklingVisionModel|NllbMoeDenseActDense|"
        r"SeamlessM4T(v2)?FeedForwardNetwork|Qwen2VisionTransformerPretrainedModel"
    )
    readers = set()
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for text in file.read_text("utf-8").split("\nclass ")[1:]:
            layers = "|".join(re.findall(r"self\.(\w+) = nn\.Linear\(", text))
            methods = re.split(r"\n    def ", text)[1:]
            calls = [m for m in methods if not re.match(r"\w*(init|tie|resize|reset|load)", m)]
            read = rf"self\.({layers})\.weight\b(?!\.(device|shape|size|is_|requires))"
            if layers and any(re.search(read, method) for method in calls):
                readers.add(re.match(r"\w+", text)[0])
    assert "MambaMixer" in readers
    assert not {name for name in readers - USES.keys() if not safe.search(name)}


def test_a_parent_that_decodes_the_weight_is_sound(x, device):
    model = build(Decodes, "nf4", device)
    assert not found(safeq.patch(model)) and not found(safeq.check(model, x))


@pytest.mark.parametrize("cls", [Reads, Decodes, CallsTheBase])
def test_an_adapter_that_is_bypassed(cls, x, device):
    safeq.patch(model := with_lora(build(cls, "nf4", device), target_modules=["proj"]))
    report = safeq.check(model, x)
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
