"""Products with a stack of experts, on every backend, against float64."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import safeq
from safeq import QuantizedWeight, backends, ops
from safeq.backends.adapter import Adapter
from safeq.backends.triton import tuning
from tests.builders import exact_weight, quantized_layer, relative_error
from tests.kernels.cards import profile

EXPERTS, CHOICES, RANK, SCALING = 6, 2, 8, 2.0
ROUTINGS = {
    "one token": lambda: torch.tensor([[4, 1]]),
    "ragged": lambda: torch.rand(37, EXPERTS).topk(CHOICES).indices,
    "empty experts": lambda: torch.tensor([[1, 4]] * 3),
    "one busy expert": lambda: torch.tensor([[5, 5]] * 35 + [[0, 5]]),
    "no expert": lambda: torch.tensor([[EXPERTS, 2], [-1, 0], [3, EXPERTS + 7]]),
    "no expert for one token": lambda: torch.tensor([[EXPERTS, 2]]),
}


class Stack:
    def __init__(self, device, kind="nf4_nested", dtype=torch.float16, transposed=False):
        layer = quantized_layer(kind, device, shape=(EXPERTS * 64, 128), dtype=dtype)
        self.weight, dense = QuantizedWeight.from_layer(layer), exact_weight(layer)
        self.dense = dense.view(EXPERTS, 64, 128).mT if transposed else dense.view(EXPERTS, 64, 128)
        outputs, self.inputs = self.dense.shape[1:]
        self.device, self.dtype, self.transposed = device, dtype, transposed
        self.A = self.random(EXPERTS * RANK, self.inputs, size=0.1)
        self.B = self.random(outputs, RANK * EXPERTS, size=0.02)
        self.bias = self.random(EXPERTS, outputs, size=0.1)

    def random(self, *shape, size=1.0, dtype=torch.float32):
        return (size * torch.randn(shape)).to(self.device, dtype).requires_grad_()

    def ours(self, x, choices):
        adapter, groups = Adapter(self.A, self.B, SCALING), ops.route(choices, EXPERTS)
        return ops.grouped_linear(
            x, self.weight, groups, self.bias, adapter, None, transposed=self.transposed
        )

    def exact(self, x, choices):
        experts = choices.flatten()
        routed, experts = (experts >= 0) & (experts < EXPERTS), experts.clamp(0, EXPERTS - 1)
        A, B = self.A.view(EXPERTS, RANK, -1), self.B.view(-1, RANK, EXPERTS).permute(2, 0, 1)
        adapted = self.dense + SCALING * B.double() @ A.double()
        inputs = x.double().repeat_interleave(len(experts) // len(x), 0)
        y = (adapted[experts] @ inputs[..., None])[..., 0] + self.bias.double()[experts]
        return y * routed[:, None]

    def assert_right(self, choices, per_choice=False, function=None):
        choices = choices.to(self.device)
        x = self.random(
            choices.numel() if per_choice else len(choices), self.inputs, dtype=self.dtype
        )
        y, exact = (function or self.ours)(x, choices), self.exact(x, choices)
        dy, leaves = torch.randn_like(y), (x, self.A, self.B, self.bias)
        ours, theirs = (
            torch.autograd.grad(y, leaves, dy),
            torch.autograd.grad(exact, leaves, dy.double()),
        )
        assert y.dtype == self.dtype
        for got, want in zip((y, *ours), (exact, *theirs), strict=True):
            assert relative_error(got, want) <= max(torch.finfo(self.dtype).eps, 1e-6)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_routing(backend, routing, transposed):
    Stack(backend.device, transposed=transposed).assert_right(ROUTINGS[routing]())
    assert ("matmul", backend.name) in backend.launched


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["fp4", "int8"])
def test_other_formats_and_a_row_for_each_choice(backend, kind, dtype):
    backend.require(dtype)
    Stack(backend.device, kind, dtype).assert_right(ROUTINGS["no expert"](), per_choice=True)


@pytest.mark.parametrize("routing", ["ragged", "no expert"])
def test_on_bitsandbytes_operators(device, routing):
    with safeq.use_backend("bitsandbytes"), backends.record() as launched:
        Stack(device).assert_right(ROUTINGS[routing]())
    assert ("matmul", "bitsandbytes") in launched


class Largest(TorchDispatchMode):
    """Notes the largest float tensor that torch allocates."""

    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        floats = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point()]
        self.values = max([self.values, *(t.numel() for t in floats)])
        return result


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("routing", ["ragged", "one busy expert", "no expert"])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_many_rows_dequantize_some_experts_at_a_time(backend, monkeypatch, routing, transposed):
    monkeypatch.setitem(tuning._VARIANTS, "matmul", lambda spec: "dequantizing is faster")
    Stack(backend.device, transposed=transposed).assert_right(ROUTINGS[routing]())
    backend.assert_ran("gather", "dequantize", "scatter", "expand", "project", "outer")


@pytest.mark.parametrize("backend", ["triton", "torch"], indirect=True)
def test_a_plan_that_waits_for_the_device_refuses_a_capture(backend, monkeypatch):
    monkeypatch.setitem(tuning._VARIANTS, "matmul", lambda spec: "dequantizing is faster")
    monkeypatch.setattr("safeq.ops.expert_plans.capturing", lambda device: True)
    with pytest.raises(safeq.BackendError, match="through the host"):
        Stack(backend.device).assert_right(ROUTINGS["ragged"]())


@pytest.mark.parametrize(
    ("tokens", "recomputes", "copies"),
    [(96, False, 2), (96, True, 2), (97, False, 2), (97, True, 3)],
)
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_how_often_a_step_reorders_b(backend, monkeypatch, tokens, recomputes, copies):
    """One of the copies is its gradient's."""
    on_a_gpu = SimpleNamespace(
        profile=lambda device: profile("A100", device), kernel=backends.dispatcher.kernel
    )
    monkeypatch.setattr("safeq.ops.expert_plans.dispatcher", on_a_gpu)
    stack = Stack(backend.device)
    function = partial(checkpoint, stack.ours, use_reentrant=False) if recomputes else None
    stack.assert_right(torch.rand(tokens, EXPERTS).topk(CHOICES).indices, function=function)
    assert backend.launched.count(("transpose", "triton")) == copies


@pytest.mark.parametrize(("tokens", "keeps_a_copy"), [(47, False), (100, True)])
def test_a_copy_of_b_is_kept_only_if_the_result_is_as_large(device, tokens, keeps_a_copy):
    stack, saved = Stack(device), []
    choices = torch.rand(tokens, EXPERTS, device=device).topk(CHOICES).indices
    x = stack.random(tokens, stack.inputs, dtype=stack.dtype)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = stack.ours(x, choices)
    assert (stack.B.nbytes <= y.nbytes) == keeps_a_copy
    [B] = [t for t in saved if t.shape == (EXPERTS, len(stack.B), RANK)]
    assert (B.data_ptr() != stack.B.data_ptr()) == keeps_a_copy


@pytest.mark.parametrize("transposed", [False, True])
def test_a_factors_gradient_is_copied_once(device, monkeypatch, transposed):
    stack, choices = Stack(device, transposed=transposed), ROUTINGS["ragged"]().to(device)
    reorder, addresses = ops.moe.reordered, []

    def noting(gradient, order):
        addresses.append((result := reorder(gradient, order)).data_ptr())
        return result

    with safeq.use_backend("torch"):
        x = stack.random(len(choices), stack.inputs, dtype=stack.dtype)
        loss = stack.ours(x, choices).sum()
        monkeypatch.setattr(ops.moe, "reordered", noting)
        loss.backward()
    factors = [stack.A, stack.B] if transposed else [stack.B]
    assert {factor.grad.data_ptr() for factor in factors} == set(addresses)


def test_no_dense_stack_or_dense_delta_exists(backend, monkeypatch):
    stack, choices = Stack(backend.device), ROUTINGS["ragged"]().to(backend.device)
    x = stack.random(len(choices), stack.inputs, dtype=stack.dtype)
    with torch.no_grad():
        stack.ours(x, choices)  # the self-tests make dense copies of their own weights
        monkeypatch.setattr("safeq.private.torch.dispatch_modes", lambda: 0)
        with Largest() as largest:
            stack.ours(x, choices)
    assert 0 < largest.values <= stack.dense.numel() // 2


def test_a_zero_adapter_changes_no_bit(backend):
    stack, choices = Stack(backend.device), ROUTINGS["no expert"]().to(backend.device)
    x = stack.random(len(choices), stack.inputs, dtype=stack.dtype)
    stack.B.data.zero_()
    bare = ops.grouped_linear(x, stack.weight, ops.route(choices, EXPERTS), stack.bias, None, None)
    assert torch.equal(stack.ours(x, choices), bare)


def test_no_tokens(device):
    stack, choices = Stack(device), torch.zeros(0, CHOICES, dtype=torch.long, device=device)
    x = stack.random(0, stack.inputs, dtype=stack.dtype)
    y = ops.combine(stack.ours(x, choices), stack.random(0, CHOICES))
    assert y.shape == (0, 64)
    assert not any(t.any() for t in torch.autograd.grad(y.sum(), (x, stack.A, stack.B)))


def test_compiles_as_one_graph(device):
    stack = Stack(device)
    compiled = torch.compile(stack.ours, fullgraph=True, backend="aot_eager")
    stack.assert_right(ROUTINGS["ragged"](), function=compiled)


@pytest.mark.parametrize("tokens", [1, 9])
def test_combine(backend, tokens):
    stack = Stack(backend.device)
    y, weights = stack.random(tokens * 3, 1100, dtype=torch.float16), stack.random(tokens, 3)
    found = ops.combine(y, weights)
    exact = (y.double().view(tokens, 3, -1) * weights[..., None]).sum(1)
    gradient = torch.randn_like(found)
    ours = torch.autograd.grad(found, (y, weights), gradient)
    theirs = torch.autograd.grad(exact, (y, weights), gradient.double())
    for got, want in zip((found, *ours), (exact, *theirs), strict=True):
        assert relative_error(got, want) <= torch.finfo(torch.float16).eps
    assert ("combine", "torch" if backend.leaves_some_to_torch else "triton") in backend.launched


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stack: setattr(stack, "A", stack.A[:-1]), "A has shape"),
        (lambda stack: setattr(stack, "B", stack.B.T), "B has shape"),
        (lambda stack: setattr(stack, "bias", stack.bias[0]), "bias has shape"),
        (lambda stack: setattr(stack, "inputs", 64), "input has shape"),
    ],
)
def test_bad_operands_are_named(device, change, message):
    change(stack := Stack(device))
    with pytest.raises(ValueError, match=message):
        stack.ours(stack.random(1, stack.inputs), ROUTINGS["one token"]().to(device))
