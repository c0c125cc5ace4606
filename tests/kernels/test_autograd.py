import gc
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import safeq
from safeq import backends
from safeq.backends import dropout
from safeq.backends.adapter import Adapter
from safeq.backends.specs import ComputeDtypes
from safeq.ops import custom_ops
from tests.builders import lora_model, relative_error
from tests.kernels.oracle import MANY, SCALING, Case


def gradients(case, function, x):
    torch.manual_seed(7)
    x.grad = case.A.grad = case.B.grad = None
    y = function(x)
    y.float().square().sum().backward()
    return y, x.grad, case.A.grad, case.B.grad


def selective(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    return lambda f: partial(checkpoint, f, use_reentrant=False, context_fn=contexts)


def with_cloning_hooks(function):
    def run(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return function(x)

    return run


WRAPPERS = {
    "reentrant": lambda f: partial(checkpoint, f, use_reentrant=True),
    "non-reentrant": lambda f: partial(checkpoint, f, use_reentrant=False),
    "selective-save": selective(CheckpointPolicy.MUST_SAVE),
    "selective-recompute": selective(CheckpointPolicy.PREFER_RECOMPUTE),
    "cloning-hooks": with_cloning_hooks,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("rows", "probability"), [(10, 0.0), (10, 0.2), (MANY, 0.0)])
def test_checkpointing_and_hooks_change_no_bit(backend, wrapper, rows, probability):
    case = Case("nf4_nested", backend.device, shape=(128, 128))
    x = case.input(rows)

    def block(x):
        return case.ours(case.ours(x, probability).tanh(), probability)

    for got, want in zip(
        gradients(case, WRAPPERS[wrapper](block), x), gradients(case, block, x), strict=True
    ):
        assert torch.equal(got, want)


def test_recomputation_stops_before_the_last_product(device):
    case = Case("nf4", device)
    x = case.input(10)
    counts = []
    for function in (case.ours, WRAPPERS["non-reentrant"](case.ours)):
        with backends.record() as launched:
            gradients(case, function, x)
        counts.append(len(launched))
    assert counts[0] == counts[1] > 0


def test_the_packed_weight_goes_through_saved_tensors(device):
    case = Case("nf4", device)
    x = case.input(10)
    want = gradients(case, case.ours, x)

    def run_then_evict(x):
        y = with_cloning_hooks(case.ours)(x)
        case.weight.data.zero_()
        case.weight.scales.zero_()
        return y

    assert torch.equal(gradients(case, run_then_evict, x)[1], want[1])


def test_no_dense_weight_outlives_a_call(backend):
    case = Case("nf4", backend.device, shape=(192, 320))
    y = case.ours(case.input(MANY))
    dense = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (192, 320)]
    assert y.requires_grad
    assert [t.dtype for t in dense if t.dtype != torch.float64] == []


@pytest.mark.parametrize("frozen", ["x", "A", "B", "AB"])
@pytest.mark.parametrize("shape", [(128, 192), (192, 128)], ids=str)
def test_only_what_is_wanted(device, frozen, shape):
    case = Case("nf4", device, shape=shape)
    x = case.input(10)
    want = gradients(case, case.ours, x)[1:]
    for name, tensor in zip("xAB", (x, case.A, case.B), strict=True):
        tensor.requires_grad_(name not in frozen)
    for name, got, full in zip("xAB", gradients(case, case.ours, x)[1:], want, strict=True):
        assert got is None if name in frozen else relative_error(got, full) < 1e-3


def test_the_output_can_be_changed_in_place(device):
    case = Case("nf4", device)
    x = case.input(2, 5)
    in_place = gradients(case, lambda x: case.ours(x).relu_(), x)
    assert torch.equal(in_place[1], gradients(case, lambda x: case.ours(x).relu(), x)[1])


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_function_transforms_and_forward_mode(device, kind):
    case = Case(kind, device, dtype=torch.float32, bias=True)
    x, tangent = case.input(10).detach(), case.input(10).detach()
    slope = tangent.double() @ (case.dense + SCALING * case.B.double() @ case.A.double()).T
    assert relative_error(torch.vmap(case.ours)(x), case.ours(x)) < 1e-6
    assert relative_error(torch.func.jvp(case.ours, (x,), (tangent,))[1], slope) < 1e-6
    with forward_ad.dual_level(), torch.no_grad():
        dual = case.ours(forward_ad.make_dual(x, tangent))
        assert relative_error(forward_ad.unpack_dual(dual).tangent, slope) < 1e-6


def test_a_jit_trace_computes_the_layer(device):
    model, x = lora_model("nf4", device).eval(), torch.randn(3, 128, device=device)
    safeq.patch(model)
    with torch.no_grad():
        assert torch.equal(torch.jit.trace(model, x)(2 * x), model(2 * x))


def test_second_derivatives(device):
    case = Case("nf4", device, dtype=torch.float32)
    x = case.input(10)

    def penalty_gradients(y):
        first = torch.autograd.grad(y.tanh().sum(), (x, case.A, case.B), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), (x, case.A, case.B))

    exact = x.double() @ (case.dense + SCALING * case.B.double() @ case.A.double()).T
    for got, want in zip(penalty_gradients(case.ours(x)), penalty_gradients(exact), strict=True):
        assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_used_twice_has_the_same_gradients_with_a_graph(device, frozen):
    case = Case("nf4", device, shape=(128, 128), dtype=torch.float32)
    x, factors = case.input(10), [t.requires_grad_(not frozen) for t in (case.A, case.B)]
    leaves, loss = [x] if frozen else [x, *factors], case.ours(case.ours(x)).square().sum()
    with_graph = torch.autograd.grad(loss, leaves, create_graph=True)
    assert max(map(relative_error, with_graph, torch.autograd.grad(loss, leaves))) < 1e-6


def test_a_vectorized_jacobian(device):
    case = Case("nf4", device, dtype=torch.float32)
    jacobian = torch.autograd.functional.jacobian(case.ours, case.input(), vectorize=True)
    assert relative_error(jacobian, case.dense + SCALING * case.B.double() @ case.A.double()) < 1e-6


@pytest.mark.parametrize(("kind", "probability"), [("nf4_nested", 0.0), ("int8", 0.1)])
def test_the_registered_operators_pass_opcheck(device, kind, probability):
    case = Case(kind, device, dtype=torch.float32, bias=True)
    x, bias = case.input(2, 5), case.bias.detach().requires_grad_()
    drawn = dropout.draw(x, probability, "hashed") if probability else None
    adapter, dtypes = (
        Adapter.saved(case.A, case.B, drawn, SCALING, probability),
        ComputeDtypes.uniform(x.dtype),
    )
    shared = custom_ops.flatten(case.weight, adapter, dtypes)
    forward = torch.library.opcheck(custom_ops.linear, (x, bias, torch.float32, *shared))
    shared = custom_ops.flatten(
        case.weight, adapter._replace(A=case.A.detach(), B=case.B.detach()), dtypes
    )
    dy = torch.randn(2, 5, 128, device=device)
    backward = torch.library.opcheck(
        custom_ops.linear_backward,
        (dy, x.detach(), x.shape, torch.float32, [True, False, True], *shared),
    )
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


def test_compiles_as_one_graph_for_all_lengths(device):
    case = Case("nf4_nested", device)
    compiled = torch.compile(case.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((5, "default"), (70, "fail_on_recompile")):
        x = case.input(3, rows)
        with torch.compiler.set_stance(stance):
            got = gradients(case, compiled, x)
        assert all(map(torch.equal, got, gradients(case, case.ours, x)))
