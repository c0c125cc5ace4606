"""However the layer changes between two tokens, DoRA's norm follows."""

import gc

import bitsandbytes as bnb
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter_from_state_dict

import safeq
from safeq import backends
from safeq.ops import plans
from tests.builders import quantized_layer, relative_error
from tests.layers.paths import projection
from tests.layers.twins import DORA, Twins, floats, in_float64, results

FP32 = torch.float32


def parts(model):
    return [p for name, p in floats(model).items() if "lora_" in name]


def step_of(optimizer, **options):
    def step(model):
        for parameter in parts(model):
            parameter.grad = torch.randn_like(parameter)
        optimizer(parts(model), lr=0.02, **options).step()

    return step


def edit_of(name, edit):
    return lambda model: edit(floats(model)[name].data)


def load(model):
    state = {name: 1.5 * p.detach() for name, p in floats(model).items()}
    projection(model).load_state_dict(state, strict=False)


def hot_swap(model):
    donor = {f"base_model.model.proj.{name}": 2 * p.detach() for name, p in floats(model).items()}
    donor = {name: value for name, value in donor.items() if "lora_" in name}
    hotswap_adapter_from_state_dict(model, donor, "a", model.peft_config["a"])


def scales_of(model):
    weight = projection(model).base_layer.weight
    return weight.SCB if weight.dtype == torch.int8 else weight.quant_state.state2.absmax


def load_other_base(model):
    base = projection(model).base_layer
    kind = "int8" if base.weight.dtype == torch.int8 else "nf4_nested"
    other = quantized_layer(kind, base.weight.device, dtype=FP32, bias=True, seed=5)
    base.load_state_dict(other.state_dict())


def cast_and_back(model):
    for parameter in parts(model):
        parameter.data = parameter.data.bfloat16().float()


CHANGES = {
    "fused AdamW": step_of(torch.optim.AdamW, fused=True),
    "8-bit AdamW": step_of(bnb.optim.AdamW8bit, min_8bit_size=64),
    "one value of A": edit_of("lora_A.a.weight", lambda A: A[-1, -1].fill_(3)),
    "the sign of B": edit_of("lora_B.a.weight", torch.Tensor.neg_),
    "the order of B": edit_of("lora_B.a.weight", lambda B: B.copy_(B.roll(16, 0))),
    "the magnitude": edit_of("lora_magnitude_vector.a.weight", lambda m: m[-1].mul_(2)),
    "the scaling": lambda model: projection(model).set_scale("a", 3),
    "load_state_dict": load,
    "a hot swap": hot_swap,
    "a cast": cast_and_back,
    "the base's scales": lambda model: scales_of(model).data.mul_(2),
    "another base": load_other_base,
}


def assert_current(model, x):
    exact = in_float64(model, [DORA])(x.double())
    with torch.no_grad():
        assert relative_error(model(x), exact) < 1e-6
    assert relative_error(model(x), exact) < 1e-6


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_the_next_token_sees_a_change(device, kind, change):
    twins = Twins(kind, device, [DORA], FP32)
    model, x = twins.ours, twins.input(2, 1)
    assert_current(model, x)
    before = model(x)
    CHANGES[change](model)
    assert_current(model, x)
    assert relative_error(model(x), before) > 1e-4


def test_the_next_token_sees_an_edit_of_the_packed_bytes(device):
    twins = Twins("int8", device, [DORA], FP32, shape=(512, 128))
    assert_current(twins.ours, twins.input(1, 1))
    projection(twins.ours).base_layer.weight.data[-9:, 5:50] = 0  # beyond the sentinel's bytes
    assert_current(twins.ours, twins.input(1, 1))


@pytest.fixture
def twins():
    if reason := backends.availability(torch.device("cpu"))["cpu"]:
        pytest.skip(reason)
    return Twins("nf4_nested", torch.device("cpu"), [DORA, DORA])


def test_a_cpu_computes_each_norm_once(twins):
    with backends.record() as launched, torch.inference_mode():
        for length in (5, 1, 1):
            twins.ours(twins.input(2, length))
    assert launched.count(("norms", "cpu")) == 2


def test_what_inference_mode_has_kept_can_be_differentiated(twins):
    x = twins.input(2, 1)
    twins.ours.requires_grad_(False)
    with torch.inference_mode():
        twins.ours(x)
    twins.ours(x.requires_grad_()).sum().backward()
    assert (
        relative_error(x.grad, torch.func.grad(lambda x: twins.exact(x).sum())(x.double())) < 0.01
    )


def test_few_norms_are_kept_and_they_go_with_their_layer(twins):
    gc.collect()
    others = set(plans._cached_scales)
    for _ in range(6):
        floats(twins.ours)["lora_B.a.weight"].data *= 1.1
        results(twins.ours, twins.input(2, 1))
    (own,) = set(plans._cached_scales) - others
    assert len(plans._cached_scales[own]) == 4
    safeq.unpatch(twins.ours)
    gc.collect()
    assert own not in plans._cached_scales
