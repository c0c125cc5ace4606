"""DoRA on a patched layer, against peft's own arithmetic in float64."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import safeq
from safeq import backends
from safeq.backends import dropout
from safeq.graphs.key import linear_key
from tests.builders import (
    autocast_as_on_cuda,
    quantized_layer,
    relative_error,
    tiny_llama,
    token_batch,
    with_lora,
)
from tests.layers.paths import assert_exact, inputs, operations, projection, run
from tests.layers.twins import DORA, Twins, adapted, floats, results

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")


def kernels(launched):
    return {kernel for kernel, _ in launched}


@pytest.mark.parametrize("rows", [1, 40, 300])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("kind", ["nf4_nested", "fp4", "int8"])
def test_the_output_and_every_gradient(device, kind, dtype, rows):
    twins = Twins(kind, device, [DORA], dtype, bias=rows != 40)
    x = twins.input(rows, 1)
    with operations() as seen, backends.record() as launched:
        twins.assert_accurate(x)
    assert seen == ["fused"] and kernels(launched) >= {"norms", "scale", "scale_back"}
    with torch.no_grad():
        unrecorded = twins.ours(x)
    assert torch.equal(unrecorded, twins.ours(x))


@pytest.mark.virtual_gpu
@pytest.mark.parametrize("card", ["T4", "A100"])
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_on_a_card(on_card, card, kind):
    device = on_card(card)
    with backends.record() as launched:
        for rows in (3, 70):
            twins = Twins(kind, device, [DORA], FP16)
            twins.assert_accurate(twins.input(1, rows))
        assert backends.disabled() == []
    library = "torch" if kind == "int8" else "bitsandbytes"
    assert launched.count(("norms", "triton" if card == "A100" else library)) == 2


def test_the_report_says_fused(device):
    assert "adapter fused" in str(safeq.patch(Twins("nf4", device, [DORA]).ours))


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_gains_of_one_leave_the_base(device, kind):
    model, x = adapted(quantized_layer(kind, device), [DORA]), inputs(device, shape=(2, 80, 128))
    safeq.patch(model)
    norms = safeq.dequantize(projection(model)).float().norm(dim=1)
    floats(model)["lora_magnitude_vector.a.weight"].data = norms
    y = model(x)
    with model.disable_adapter():
        assert torch.equal(run(model, x, ["base"]), y)


def test_a_gain_too_small_for_16_bits_acts_on_average(device):
    model, x = adapted(quantized_layer("nf4", device), [DORA]), inputs(device, shape=(64, 128))
    safeq.patch(model)
    before = model(x).double()
    floats(model)["lora_magnitude_vector.a.weight"].data *= 1.001
    assert (model(x).double().norm() / before.norm()).item() == pytest.approx(1.001, abs=2e-4)


@pytest.mark.parametrize(
    "configs",
    [
        [DORA, {}],
        [dict(lora_bias=True, r=3), DORA],
        [{}, DORA | dict(use_rslora=True), dict(lora_bias=True), DORA | dict(r=5)],
    ],
)
def test_several_adapters_in_pefts_order(device, configs):
    twins = Twins("nf4", device, configs)
    with operations() as seen:
        twins.assert_accurate(twins.input(2, 8))
    assert seen == ["fused"]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
@pytest.mark.parametrize("probability", [0.1, 0.75])
def test_dropout_reaches_the_scaled_base_product(device, kind, dtype, probability):
    twins = Twins(kind, device, [DORA | dict(lora_dropout=probability)], dtype)
    x = twins.input(2, 40)
    keep = torch.rand(x.shape, device=device) > probability

    def drop(x, p, training, inplace):
        return x * keep / (1 - p)

    with (
        mock.patch.object(dropout, "draw", lambda *_: keep),
        mock.patch.object(torch.nn.functional, "dropout", drop),
        operations() as seen,
    ):
        twins.assert_accurate(x)
    assert seen == ["fused", "base"]


def test_both_products_see_one_mask(device):
    """Without B and with no magnitude, what is left of the base is its dropped inputs' part."""
    model = adapted(quantized_layer("nf4", device, dtype=FP32), [DORA | dict(lora_dropout=0.5)])
    safeq.patch(model)
    x = inputs(device, FP32, (1, 128)).requires_grad_()
    floats(model)["lora_magnitude_vector.a.weight"].data *= 0.5  # 1 + (0.5 - 1) / 0.5 = 0
    y = model(x)
    dx, dB = torch.autograd.grad(y.sum(), [x, floats(model)["lora_B.a.weight"]])
    keep = dx.abs() < 1e-5
    assert 40 < keep.sum() < 88
    assert relative_error(dB[0], 2 * floats(model)["lora_A.a.weight"] @ (x * keep)[0]) < 1e-5


def test_dropout_follows_the_layers_mode_too(device):
    twins = Twins("nf4", device, [DORA | dict(lora_dropout=0.5)])
    for model in twins.all:
        projection(model.eval()).lora_dropout.train()
    twins.assert_accurate(twins.input(2, 8))


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_fused_calls_may_follow_pefts_which_touch_the_layers_state(device, kind):
    twins = Twins(kind, device, [DORA])
    x = twins.input(2, 8)
    with projection(twins.ours).base_layer.register_forward_hook(lambda *_: None):
        found = [run(twins.ours, x, ["base"]) for _ in range(2)]
    for y in *found, run(twins.ours, x, ["fused"]):
        assert_exact(y, twins.exact(x.double()))


def test_what_is_left_to_peft(device):
    twins = Twins("nf4", device, [{}, DORA | dict(lora_dropout=0.5)])
    for model in twins.all:
        projection(model).lora_dropout["b"].p = 0.0
    assert "follows another adapter" in str(safeq.patch(twins.ours))
    twins.assert_accurate(twins.input(2, 8))
    model, calls = twins.ours.eval(), []
    run(model, twins.input(2), ["fused"])
    projection(model).lora_magnitude_vector["b"].register_forward_hook(lambda *_: calls.append(1))
    run(model, twins.input(2), ["base"])
    assert calls == [1]


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_autocast_gives_pefts_dtype(device, dtype):
    twins = Twins("nf4", device, [DORA])

    def call(model, x):
        if model is twins.exact:
            return model(x)
        with autocast_as_on_cuda(device, BF16):
            return model(x)

    for rows in (4, 100):
        twins.assert_accurate(twins.input(rows).to(dtype), call)


def test_16_bit_adapters_and_tensor_scaling(device):
    twins = Twins("nf4", device, [DORA])
    for model in twins.all:
        projection(model).scaling["a"] = torch.tensor(3.0, device=device)
        for parameter in floats(model).values():
            parameter.data = parameter.data.to(BF16 if model is not twins.exact else torch.float64)
    twins.assert_accurate(twins.input(2, 8))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, reentrant):
    twins = Twins("nf4", device, [DORA | dict(lora_dropout=0.2)])
    found = []
    for call in twins.ours, lambda x: checkpoint(twins.ours, x, use_reentrant=reentrant):
        torch.manual_seed(0)
        twins.ours.zero_grad()
        call(twins.input(2, 8).requires_grad_()).square().sum().backward()
        found.append([p.grad for p in floats(twins.ours).values()])
    assert all(map(torch.equal, *found))


def test_second_derivatives_transforms_and_modes(device):
    twins = Twins("nf4", device, [DORA], FP32)

    def penalty(model, x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    def tangent(model, x):
        return torch.func.jvp(model, (x,), (x.flip(0),))[1]

    def batched(model, x):
        y, magnitude = model(x), floats(model)["lora_magnitude_vector.a.weight"]
        dy = torch.stack([y, y.flip(0)]).detach()
        return (
            y
            * torch.autograd.grad(y, magnitude, dy, is_grads_batched=True, retain_graph=True)[0][1]
        )

    def counted(model, x):
        with FlopCounterMode(display=False):
            return projection(model).forward(x)

    x = twins.input(5)
    for call in penalty, tangent, batched, counted:
        ours, exact = results(twins.ours, x, call), results(twins.exact, x.double(), call)
        assert exact.keys() - ours.keys() <= {"base_layer.bias"}  # where its gradient is zero
        assert max(relative_error(ours[name], exact[name]) for name in ours) < 1e-6


@pytest.mark.parametrize("probability", [0.0, 0.5])
def test_compiles_as_one_graph_that_follows_the_adapter(device, probability):
    torch.compiler.reset()
    twins = Twins("nf4_nested", device, [DORA | dict(lora_dropout=probability)])
    compiled = torch.compile(twins.ours, fullgraph=True, backend="aot_eager", dynamic=True)
    if probability:
        x = twins.input(2, 8)
        assert not torch.equal(compiled(x), compiled(x))
        return
    for rows in (8, 90):
        with backends.record() as launched:
            twins.assert_accurate(
                twins.input(2, rows), lambda m, x: (compiled if m is twins.ours else m)(x)
            )
        assert "norms" in kernels(launched)
        for model in twins.all:
            floats(model)["lora_B.a.weight"].data *= 3


def test_copies_empty_inputs_and_bad_magnitudes(device):
    twins = Twins("nf4", device, [DORA])
    model, x = twins.ours, twins.input(2, 8)
    y = model(x)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(run(twin, x, ["fused"]), y)
    assert not any(t.any() for t in results(model, twins.input(2, 0)).values())
    magnitude = floats(model)["lora_magnitude_vector.a.weight"]
    key, old = linear_key(projection(model)), magnitude.data
    magnitude.data = old[:-1].clone()
    assert linear_key(projection(model)) != key
    with pytest.raises(ValueError, match=r"magnitude has shape \[95\]"):
        model(x)


def test_the_int8_product_serves_the_rows_and_not_the_norms():
    twins = Twins("nf4", torch.device("cpu"), [DORA])
    x = twins.input(2, 80)
    safeq.patch(twins.ours, matmul="int8")
    with backends.record() as launched:
        ours = results(twins.ours, x)
    assert launched.count(("matmul_int8", "torch")) == 2
    for name, exact in results(twins.exact, x.double()).items():
        assert relative_error(ours[name], exact) < 0.02


def test_a_merged_dora_is_fused_too(device):
    twins = Twins("nf4", device, [DORA, {}])
    x = twins.input(2, 8)
    twins.ours.merge_adapter()
    assert_exact(run(twins.ours, x, ["fused"]), twins.exact(x.double()))


def test_a_fine_tune_follows_stock_through_saving_and_reloading(device, tmp_path):
    batch, logits = token_batch(device), []
    for patched in (False, True):
        torch.manual_seed(0)
        model = with_lora(
            tiny_llama("nf4", device, dtype=FP32), target_modules="all-linear", **DORA
        )
        if patched:
            safeq.patch(model)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
        for _ in range(3):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        logits.append(model(**batch).logits)
    model.save_pretrained(tmp_path)
    stock = type(model).from_pretrained(tiny_llama("nf4", device, dtype=FP32), tmp_path)
    assert relative_error(logits[1], logits[0]) < 1e-5
    assert relative_error(logits[1], stock(**batch).logits) < 1e-5
