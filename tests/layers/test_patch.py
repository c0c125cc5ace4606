import subprocess
import sys

import bitsandbytes as bnb
import peft
import pytest
import torch

import safeq
from tests.builders import (
    FORMATS,
    Projection,
    exact_output,
    lora_model,
    quantized_layer,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.layers.paths import assert_as_accurate, assert_exact, inputs, operations, projection, run


def output_and_gradients(forward, layer, x):
    x = x.clone().requires_grad_()
    y = forward(x)
    upstream = inputs(x.device, torch.bfloat16, y.shape).to(y.dtype)
    adapter = [layer.lora_A["default"].weight, layer.lora_B["default"].weight]
    return y, *torch.autograd.grad(y, [x, *adapter], upstream)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_outputs_and_gradients_are_as_accurate_as_stock(device, kind, autocast, dtype, monkeypatch):
    stock, model = (lora_model(kind, device, bias=True) for _ in range(2))
    model.load_state_dict(peft_only(stock), strict=False)
    layer, x = projection(model), inputs(device, dtype)
    exact = output_and_gradients(lambda x: exact_output(layer, x), layer, x.double())
    safeq.patch(model)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        got = output_and_gradients(lambda x: run(model, x, ["fused"]), layer, x)
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: autocast)  # peft asks CUDA
        theirs = output_and_gradients(stock, projection(stock), x)
    assert got[0].dtype == dtype
    for values in zip(got, theirs, exact, strict=True):
        assert_as_accurate(*values)


def peft_only(model):
    return {key: value for key, value in model.state_dict().items() if "lora_" in key}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_bare_layer_is_patched(device, kind):
    layer, x = quantized_layer(kind, device, bias=True), inputs(device)
    exact = exact_output(layer, x)
    assert "no adapter" in str(safeq.patch(layer))
    assert_exact(run(layer, x, ["base"]), exact)


@pytest.mark.parametrize("cls", [bnb.nn.LinearNF4, bnb.nn.LinearFP4])
def test_named_subclasses_keep_their_class(device, cls):
    layer = cls(128, 96).to(device)
    safeq.patch(layer)
    assert isinstance(layer, cls) and type(layer).__name__ == cls.__name__
    x = inputs(device)
    assert_exact(run(layer, x, ["base"]), exact_output(layer, x))


@pytest.mark.parametrize("kind", ["nf4_nested", "fp4", "int8"])
def test_patch_is_idempotent_and_unpatch_restores_stock(device, kind):
    model, batch = with_lora(tiny_llama(kind, device)).eval(), token_batch(device)
    before = model(**batch).logits
    classes, parameters = [type(m) for m in model.modules()], list(model.parameters())
    attributes = [set(vars(m)) for m in model.modules()]

    assert safeq.patch(model).routes == safeq.patch(model).routes
    assert [type(m).__name__ for m in model.modules()] == [c.__name__ for c in classes]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    with operations() as seen:
        model(**batch)
    assert (seen.count("fused"), seen.count("base")) == (4, 10)

    safeq.unpatch(model)
    assert [type(m) for m in model.modules()] == classes
    assert [set(vars(m)) for m in model.modules()] == attributes
    with operations() as seen:
        assert torch.equal(model(**batch).logits, before)
    assert not seen


def test_an_error_in_the_last_layer_leaves_every_layer_stock(device):
    model = with_lora(tiny_llama("nf4", device))
    state = model.base_model.model.model.layers[1].mlp.down_proj.weight.quant_state
    state.absmax = state.absmax[:3].clone()
    classes = [type(m) for m in model.modules()]
    with pytest.raises(safeq.QuantStateError, match=r"layers\.1\.mlp\.down_proj"):
        safeq.patch(model)
    assert [type(m) for m in model.modules()] == classes


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_patch_before_get_peft_model_is_fused(device, kind):
    model = Projection(quantized_layer(kind, device))
    safeq.patch(model)
    model, x = with_lora(model, target_modules=["proj"]), inputs(device)
    assert_exact(run(model, x, ["fused"]), exact_output(projection(model), x))


def test_an_adapter_added_later_to_other_layers_is_fused(device):
    model = with_lora(tiny_llama("nf4", device))
    safeq.patch(model)
    model.add_adapter("mlp", peft.LoraConfig(target_modules=["up_proj"]))
    model.base_model.set_adapter(["default", "mlp"])
    with operations() as seen:
        model(**token_batch(device))
    assert seen.count("fused") == 6


def test_other_models_stay_stock(device):
    safeq.patch(lora_model("nf4", device))
    other = lora_model("nf4", device)
    assert not any(type(m).__module__.startswith("safeq") for m in other.modules())


def test_a_subclass_with_its_own_forward_is_reported_and_left_alone(device):
    class Doubling(bnb.nn.Linear4bit):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Projection(Doubling(128, 96).to(device))
    report = safeq.patch(model)
    assert [(f.code, f.where) for f in report.findings] == [("not-patched", "proj")]
    run(model, inputs(device), [])


def test_a_model_without_quantized_layers_gets_a_warning():
    with pytest.warns(UserWarning, match="no bitsandbytes layers"):
        report = safeq.patch(torch.nn.Linear(4, 4))
    assert [f.code for f in report.findings] == ["not-quantized"]


@pytest.mark.parametrize("function", ["patch", "unpatch", "merge"])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not str"):
        getattr(safeq, function)("path/to/model")


@pytest.mark.parametrize("value", ["off", "False", 0, 1, None])
def test_graphs_takes_only_auto_or_a_bool(value):
    layer = quantized_layer()
    with pytest.raises(TypeError, match=f'must be "auto", True or False, not {value!r}'):
        safeq.patch(layer, graphs=value)
    assert type(layer) is bnb.nn.Linear4bit


def test_checkpointing_switched_on_by_hand_is_repaired(device):
    model, batch = with_lora(tiny_llama("nf4", device)).train(), token_batch(device)
    for block in model.base_model.model.model.layers:
        block.gradient_checkpointing = True
    with pytest.raises(AttributeError, match="_gradient_checkpointing_func"):
        model(**batch)
    report = safeq.patch(model)
    assert {f.code for f in report.findings} == {"checkpointing-not-enabled"} and report.ok
    with operations() as seen:
        model(**batch).loss.backward()
    assert seen.count("fused") == 8  # each of the four is recomputed
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)


def test_importing_safeq_loads_nothing_heavy():
    code = "import safeq, sys; assert not {'torch', 'peft', 'bitsandbytes'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(safeq, name) for name in safeq.__all__)
