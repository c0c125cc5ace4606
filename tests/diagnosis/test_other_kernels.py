"""A framework that computes a layer by itself, as axolotl's LoRA kernels do, is named."""

from types import FunctionType, MethodType

import bitsandbytes as bnb
import pytest
import torch

import safeq
from tests import builders
from tests.layers.paths import assert_exact, inputs, operations, projection, run


def decoded(layer):
    weight = layer.base_layer.weight
    return bnb.functional.dequantize_4bit(weight.data, getattr(weight, "quant_state", None))


def project(layer, x):
    adapter = layer.lora_B["default"](layer.lora_A["default"](x)) * layer.scaling["default"]
    return x @ decoded(layer).T + adapter


def fused_mlp(self, x):
    gated = self.act_fn(project(self.gate_proj, x)) * project(self.up_proj, x)
    return project(self.down_proj, gated)


def by_name(*names, last):
    def fused_by_name(self, x):
        gate, up = (project(getattr(self, name), x) for name in names)
        return project(getattr(self, last), self.act_fn(gate) * up)

    return fused_by_name


def call(layer, x):
    return layer(x)


def calling_mlp(self, x):
    """Like Liger's, it replaces the forward and still calls the layers."""
    return self.down_proj(self.act_fn(call(self.gate_proj, x)) * self.up_proj(x))


def from_axolotl(function):
    scope = globals() | {"__name__": "axolotl.kernels.lora"}
    return FunctionType(function.__code__, scope, closure=function.__closure__)


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(
    ("forward", "bypassed"),
    [(fused_mlp, 3), (by_name("gate_proj", "up_proj", last="down_proj"), 3), (calling_mlp, 0)],
)
def test_the_report_names_the_layers_that_are_not_called(device, forward, bypassed, known):
    base = builders.tiny_llama("nf4", device, dtype=torch.float32)
    report = safeq.patch(base)
    model = builders.with_lora(base, target_modules="all-linear")
    batch = builders.token_batch(device)
    expected = model(**batch).logits
    mlp = base.model.layers[1].mlp
    mlp.forward = MethodType(from_axolotl(forward) if known and bypassed else forward, mlp)
    with operations() as seen:
        assert_exact(model(**batch).logits, expected)
    assert len(seen) == 14 - bypassed

    names = [f"model.layers.1.mlp.{role}_proj" for role in ("gate", "up", "down")][:bypassed]
    findings = safeq.check(base, batch).findings
    assert [(f.code, f.where) for f in findings] == [("other-kernels", n) for n in names]
    assert all(("lora_mlp_kernel" in f.fix) == known for f in findings)
    assert report.findings == (findings if known else [])
    routes = {name: route for route, layers in report.routes.items() for name in layers}
    assert [name for name, route in routes.items() if "adapter fused" not in route] == names * known


@pytest.mark.parametrize(("package", "path"), [("swift.tuners.peft", "fused"), ("mine", "base")])
def test_only_ms_swifts_own_wrapper_keeps_the_adapter_fused(device, package, path):
    def keep_device_forward(self, x):
        return self.forward_origin(x.to(self.weight.device))

    keep_device_forward.__module__ = package
    model = builders.lora_model("nf4", device)
    safeq.patch(model)
    layer, x = projection(model), inputs(device)
    for factor in layer.lora_A["default"], layer.lora_B["default"]:
        factor.forward_origin = factor.forward
        factor.forward = MethodType(keep_device_forward, factor)
    assert_exact(run(model, x, [path]), builders.exact_output(layer, x))
    factor.forward_origin = lambda x: 2 * torch.nn.Linear.forward(factor, x)
    run(model, x, ["base"])
