"""One layer with several adapters, three times: patched, stock, and peft's own in float64."""

import copy
import warnings

import peft
import torch
from torch import nn

import safeq
from tests.builders import Projection, exact_weight, quantized_layer
from tests.layers.paths import assert_as_accurate, inputs, projection

DORA = dict(use_dora=True)


def adapted(layer, configs):
    """The layer under an adapter for each config, named a, b, c and so on, and all active."""
    names, model = "abcdefgh"[: len(configs)], Projection(layer)
    for name, options in zip(names, configs, strict=True):
        config = peft.LoraConfig(**dict(r=8, lora_alpha=16, target_modules=["proj"]) | options)
        with warnings.catch_warnings(action="ignore"):  # of a lora_bias without a base bias
            if name == "a":
                model = peft.get_peft_model(model, config, name)
            else:
                model.add_adapter(name, config)
    model.base_model.set_adapter(list(names))
    return model


def floats(model):
    """The parameters that can be trained, by their names in the layer."""
    named = projection(model).named_parameters()
    return {name: p for name, p in sorted(named) if name != "base_layer.weight"}


def train_a_little(model):
    rng = torch.Generator().manual_seed(1)
    for name, parameter in floats(model).items():
        noise = torch.randn(parameter.shape, generator=rng).to(parameter)
        if "magnitude" in name:
            parameter.data *= (0.3 * noise).exp()
        elif "lora_" in name:
            parameter.data = 0.05 * noise
    return model


def in_float64(model, configs):
    base = projection(model).base_layer
    dense = nn.Linear(base.in_features, base.out_features, base.bias is not None)
    dense.weight.data = exact_weight(base)
    exact = adapted(dense.to(base.weight.device), configs).double().train(model.training)
    for own, given in zip(floats(exact).values(), floats(model).values(), strict=True):
        own.data = given.detach().double()
    projection(exact).scaling.update({k: float(v) for k, v in projection(model).scaling.items()})
    return exact


class Twins:
    def __init__(self, kind, device, configs, dtype=torch.bfloat16, **options):
        self.device, self.dtype, self.configs = device, dtype, configs
        layer = quantized_layer(kind, device, dtype=dtype, **dict(bias=True) | options)
        self.stock = train_a_little(adapted(layer, configs))
        self.ours = copy.deepcopy(self.stock)
        safeq.patch(self.ours)
        self.exact = in_float64(self.ours, configs)
        self.all = self.ours, self.stock, self.exact
        for model in self.all:
            for parameter in floats(model).values():
                parameter.requires_grad_()

    def input(self, *shape):
        return inputs(self.device, self.dtype, (*shape, projection(self.ours).in_features))

    def assert_accurate(self, x, call=lambda model, x: model(x)):
        """The output and every gradient, by the project's tolerance."""
        ours, stock = (results(model, x, call) for model in self.all[:2])
        exact = results(self.exact, x.double(), call)
        assert ours["output"].dtype == stock["output"].dtype
        assert ours.keys() == exact.keys()
        for name in exact:
            assert_as_accurate(ours[name], stock[name], exact[name], self.dtype)


def results(model, x, call=lambda model, x: model(x)):
    leaves = floats(model) | {"input": x.detach().requires_grad_()}
    y = call(model, leaves["input"])
    dy = inputs(y.device, shape=y.shape).flip(-1).to(y.dtype)
    found = torch.autograd.grad(y, list(leaves.values()), dy, allow_unused=True)
    return {"output": y} | {name: g for name, g in zip(leaves, found, strict=True) if g is not None}
