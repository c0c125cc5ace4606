"""A layer whose operands are on record notices every edit on its very next call."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize

import safeq
from safeq.nn import records
from safeq.nn.lora import LoraLinear
from safeq.nn.shared import shared_outputs
from tests.builders import Projection, quantized_layer, with_lora
from tests.layers.paths import inputs, randomize


def build(device, kind="nf4_nested"):
    """Four layers, of which the second has no sentinel."""
    inner = Projection(quantized_layer(kind, device, bias=True))
    for name in "abc":
        inner.add_module(name, quantized_layer(kind, device, bias=True))
    options = dict(target_modules=["proj", *"abc"], lora_dropout=0.5)
    model = with_lora(inner, **options)
    model.add_adapter("other", peft.LoraConfig(r=4, **options))
    randomize(model, "other")
    safeq.patch(model.eval())
    return model, inner


def alone(inner, x):
    return inner.a(x)


def shared(inner, x):
    outputs = shared_outputs([inner.proj, inner.a], x)
    return inner.a(x) if isinstance(outputs, str) else outputs[1]


def warm(call, inner, x):
    for _ in range(records.CALLS_BEFORE_RECORD):
        y = call(inner, x)
    with mock.patch.object(LoraLinear, "fused_adapters", side_effect=AssertionError):
        assert torch.equal(call(inner, x), y)
    return y


def doubled(module, args, output):
    return 2 * output


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def set_data(tensor, change):
    tensor.data = change(tensor.data)


def state(layer):
    return layer.base_layer.weight.quant_state


EDITS = {
    "scaling": lambda layer: layer.scaling.update(default=5.0),
    "the active adapter": lambda layer: layer.set_adapter("other"),
    "the active list": lambda layer: layer.active_adapter.append("other"),
    "disabling": lambda layer: layer.enable_adapters(False),
    "deleting": lambda layer: layer.delete_adapter("default"),
    "dropout's mode": lambda layer: layer.lora_dropout.default.train(),
    "a new module": lambda layer: layer.lora_dropout.update({"default": nn.Tanh()}),
    "a new A": lambda layer: setattr(
        layer.lora_A.default, "weight", nn.Parameter(2 * layer.lora_A.default.weight)
    ),
    "B's data": lambda layer: set_data(layer.lora_B.default.weight, lambda t: 2 * t),
    "B's strides": lambda layer: set_data(
        layer.lora_B.default.weight, lambda t: t.view(t.shape[::-1]).T
    ),
    "B's shape": lambda layer: set_data(layer.lora_B.default.weight, lambda t: t[:-1]),
    "B's dtype": lambda layer: set_data(layer.lora_B.default.weight, torch.Tensor.double),
    "a parametrization": lambda layer: parametrize.register_parametrization(
        layer.lora_B.default, "weight", Doubled()
    ),
    "a class": lambda layer: setattr(
        layer.lora_B.default, "__class__", type("Own", (nn.Linear,), {"forward": lambda s, x: 0})
    ),
    "a forward": lambda layer: setattr(layer.lora_B.default, "forward", lambda x: 0),
    "a hook on the layer": lambda layer: layer.register_forward_hook(doubled),
    "a hook on the base": lambda layer: layer.base_layer.register_forward_hook(doubled),
    "a hook in the table": lambda layer: layer.lora_A.default._forward_hooks.update({0: doubled}),
    "no bias": lambda layer: setattr(layer.base_layer, "bias", None),
    "the compute dtype": lambda layer: setattr(layer.base_layer, "compute_dtype", torch.float64),
    "scales in place": lambda layer: state(layer).state2.absmax.mul_(2),
    "the offset": lambda layer: state(layer).offset.mul_(2),
    "no scales": lambda layer: setattr(state(layer), "absmax", None),
    "the scales' data": lambda layer: set_data(state(layer).state2.absmax, lambda t: 2 * t),
    "bytes in place": lambda layer: layer.base_layer.weight.zero_(),
    "the bytes' length": lambda layer: set_data(layer.base_layer.weight, lambda t: t[:-16]),
}


def outcome(call, inner, x):
    torch.manual_seed(0)
    try:
        return call(inner, x).tolist()
    except Exception as error:
        return repr(error)


@pytest.mark.parametrize("call", [alone, shared])
@pytest.mark.parametrize("name", EDITS)
@torch.no_grad()
def test_an_edit_has_the_effect_that_it_has_without_a_record(device, name, call):
    (_, inner), x = build(device), inputs(device)
    inner.a.set_adapter(["default"])
    twin = copy.deepcopy(inner)
    call(twin, x)
    before = warm(call, inner, x).tolist()
    for each in inner, twin:
        EDITS[name](each.a)
    assert before != outcome(call, inner, x) == outcome(call, twin, x)


def test_a_hook_for_every_module_is_noticed(device):
    (_, inner), x, called = build(device), inputs(device), []
    warm(alone, inner, x)
    with register_module_forward_hook(lambda module, *_: called.append(module)):
        inner.a(x)
    assert inner.a.lora_A.default in called


def test_an_option_of_accelerates_hook_is_noticed(device):
    (_, inner), x, hook = build(device), inputs(device), AlignDevicesHook(device)
    add_hook_to_module(inner.a.lora_B.default, hook)
    assert warm(alone, inner, x).requires_grad
    hook.no_grad = True
    assert not inner.a(x).requires_grad


def test_int8_scales_are_watched(device):
    (_, inner), x = build(device, "int8"), inputs(device)
    before, base = warm(alone, inner, x), inner.a.base_layer
    base.weight.SCB = 2 * base.weight.SCB
    assert not torch.equal(inner.a(x), before)


def test_a_sentinel_still_watches_the_bytes(device):
    (_, inner), x = build(device), inputs(device)
    warm(shared, inner, x)
    inner.proj.base_layer.weight.data[::97].fill_(1)
    with pytest.raises(safeq.QuantStateError, match="proj"):
        for _ in range(1 if device.type == "cpu" else 16):
            shared(inner, x).cpu()


def test_gradients_follow_what_is_trained_now(device):
    (_, inner), x = build(device), inputs(device)
    A, B = inner.a.lora_A.default.weight, inner.a.lora_B.default.weight
    first = torch.autograd.grad(shared(inner, x).sum(), B)[0]
    warm(shared, inner, x)
    A.requires_grad_(False)
    shared(inner, x).sum().backward()
    assert A.grad is None and torch.equal(B.grad, first)


def test_a_record_keeps_no_tensor_alive(device):
    (model, inner), x = build(device), inputs(device)
    with torch.no_grad():
        warm(shared, inner, x)
        factor = weakref.ref(inner.a.lora_A.default.weight)
        model.delete_adapter("default")
        gc.collect()
        assert factor() is None
        warm(shared, inner, x)
    packed = weakref.ref(inner.a.base_layer.weight.untyped_storage())
    inner.a.to("meta")
    gc.collect()
    assert packed() is None


def test_a_layer_that_keeps_changing_is_seldom_recorded(device):
    (model, inner), x = build(device), inputs(device)
    with mock.patch("safeq.nn.linear.remember", wraps=records.remember) as remember:
        for _ in range(30):
            inner.a(x)
            with model.disable_adapter():
                inner.a(x)
    assert remember.call_count == 1


def test_a_copy_has_no_record_of_the_original(device):
    (_, inner), x = build(device), inputs(device)
    before = warm(alone, inner, x)
    for twin in copy.deepcopy(inner), pickle.loads(pickle.dumps(inner)):
        twin.a.lora_B.default.weight.data.zero_()
        assert not torch.equal(twin.a(x), before)
    assert torch.equal(inner.a(x), before)
