"""Layers that share a launch give what each gives alone."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from safeq import backends, ops
from safeq.backends import cuda, dispatcher, self_test, triton
from safeq.backends.adapter import Adapter
from safeq.backends.dispatch import Kernel
from safeq.backends.specs import ComputeDtypes, bind_torch
from safeq.backends.specs.adapter import AdapterSpec
from safeq.backends.specs.weight import ACTIVATIONS, WeightSpec
from safeq.ops.autotune import Autotuned, AutotuneResult
from safeq.weights import Format
from tests.builders import relative_error
from tests.kernels import cards
from tests.kernels.oracle import MANY, SCALING, Case

FP16, FP32 = torch.float16, torch.float32


class Siblings:
    """Layers of these widths and ranks on one input. The second has a bias."""

    def __init__(self, kind, device, widths=(128, 64, 64), ranks=(8, 8, 8), **options):
        self.cases = [
            Case(kind, device, shape=(n, 128), rank=rank or 1, seed=i, bias=i == 1, **options)
            for i, (n, rank) in enumerate(zip(widths, ranks, strict=True))
        ]
        self.ranks, self.input = ranks, self.cases[0].input
        self.compute_dtype = self.cases[0].compute_dtype
        adapted = [case for case, rank in zip(self.cases, ranks, strict=True) if rank]
        self.factors = [t for case in adapted for t in (case.A, case.B)]

    def layers(self, dropouts=(0.0, 0.0, 0.0)):
        return [
            (case.weight, case.bias, Adapter(case.A, case.B, SCALING + p, p) if rank else None)
            for case, rank, p in zip(self.cases, self.ranks, dropouts, strict=False)
        ]

    def shared(self, x, *dropouts, **options):
        return ops.shared_linear(x, self.layers(*dropouts), self.compute_dtype, **options)

    def alone(self, x, *dropouts, **options):
        layers = self.layers(*dropouts)
        return [ops.linear(x, *layer, self.compute_dtype, **options) for layer in layers]

    def exact(self, x):
        x, ys = x.double(), []
        for case, rank in zip(self.cases, self.ranks, strict=True):
            y = x @ case.dense.T + (0 if case.bias is None else case.bias.double())
            ys.append(y + SCALING * x @ case.A.double().T @ case.B.double().T if rank else y)
        return ys

    def results(self, function, x, *arguments, **options):
        """The outputs, dX, and each dA and dB."""
        torch.manual_seed(0)
        ys, rng = function(x, *arguments, **options), torch.Generator().manual_seed(3)
        dys = [torch.randn(y.shape, generator=rng).half().to(y) for y in ys]
        return *ys, *torch.autograd.grad(ys, (x, *self.factors), dys)


def assert_close(got, want, dtype=FP16):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, theirs) <= torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("kind", "rows", "ranks"),
    [
        ("nf4_nested", 2, (8, 8, 8)),
        ("int8", 5, (8, 0, 8)),
        ("fp4", 40, (4, 16, 0)),
        ("nf4", MANY, (0, 8, 8)),
    ],
)
def test_both_passes_are_as_accurate_as_separate_ones(backend, kind, rows, ranks):
    siblings = Siblings(kind, backend.device, ranks=ranks)
    x = siblings.input(rows)
    got = siblings.results(siblings.shared, x)
    if backend.name != "torch" and rows == 2:
        assert backend.launched.count(("matmul", backend.name)) == 2
    with backends.use_backend("torch"):
        alone = siblings.results(siblings.alone, x)
    for ours, theirs, exact in zip(got, alone, siblings.results(siblings.exact, x), strict=True):
        limit = max(1.5 * relative_error(theirs, exact), torch.finfo(FP16).eps)
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, exact) <= limit


@pytest.mark.parametrize("dropouts", [(0.25, 0.5, 0.25), (0.0, 0.5, 0.0)])
def test_each_adapter_has_its_own_mask(backend, dropouts):
    siblings = Siblings("nf4", backend.device)
    x = siblings.input(2, 3)
    assert_close(*(siblings.results(f, x, dropouts) for f in (siblings.shared, siblings.alone)))


@pytest.mark.parametrize("ranks", [(8, 8, 8), (4, 0, 16)])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_new_adapter_changes_no_bit(backend, rows, ranks):
    siblings = Siblings("nf4_nested", backend.device, ranks=ranks)
    for case in siblings.cases:
        case.B.data.zero_()
    x = siblings.input(rows)
    bare = [(weight, bias, None) for weight, bias, _ in siblings.layers()]
    without = ops.shared_linear(x.detach(), bare, FP16)
    assert all(map(torch.equal, siblings.shared(x), without))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rows", [2, 9])
def test_the_epilogue_rounds_as_separate_operations(backend, activation, rows):
    siblings = Siblings("nf4_nested", backend.device, widths=(72, 72), ranks=(8, 0))
    x = 4 * siblings.input(rows)
    assert len(siblings.shared(x, activation=activation)) == 2  # the gradient needs both
    with torch.no_grad():
        gate, up = siblings.shared(x)
        outputs = siblings.shared(x, activation=activation)
    assert len(outputs) == 1 or backend.name == "torch" or rows > 2
    want = [gate, up] if len(outputs) == 2 else [ACTIVATIONS[activation](gate) * up]
    assert_close(outputs, want)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@torch.no_grad()
def test_the_cpus_epilogue_is_accurate_for_each_value(activation):
    """With x = 0 the biases are the activation's inputs."""
    if reason := backends.availability(torch.device("cpu"))["cpu"]:
        pytest.skip(reason)
    case = Case("nf4", torch.device("cpu"), shape=(512, 64))
    extremes = torch.tensor([-1e30, -1e4, 1e4, 1e30, torch.inf, torch.nan])
    values = torch.cat([torch.linspace(-100, 100, 206), torch.linspace(-5, 5, 300), extremes])
    layers = [(case.weight, bias, None) for bias in (values, torch.ones(512))]
    [[got]] = ops.shared_linear(torch.zeros(1, 64), layers, None, activation=activation)
    want = ACTIVATIONS[activation](values.double()).float()
    eps = torch.finfo(torch.float32).eps
    torch.testing.assert_close(got, want, rtol=2 * eps, atol=eps, equal_nan=True)


def test_weights_of_different_formats_get_a_launch_each(device):
    cases = Case("nf4_nested", device, bias=True), Case("int8", device, shape=(64, 192), rank=4)
    layers = [(case.weight, case.bias, Adapter(case.A, case.B, SCALING)) for case in cases]
    x = cases[0].input(6)[::2]
    for y, layer in zip(ops.shared_linear(x, layers, None), layers, strict=True):
        assert torch.equal(y, ops.linear(x, *layer, None))


def test_only_what_needs_a_gradient_gets_one(device):
    siblings = Siblings("nf4", device, ranks=(8, 0, 8))
    x = siblings.input(3)
    q, k, v = siblings.shared(x.detach())
    assert (q.requires_grad, k.requires_grad, v.requires_grad) == (True, False, True)
    wrt = x, *siblings.factors
    got, want = (
        torch.autograd.grad(f(x)[2].float().sum(), wrt, allow_unused=True)
        for f in (siblings.shared, siblings.alone)
    )
    assert got[1] is None and got[2] is None
    assert_close(got[:1] + got[3:], want[:1] + want[3:])


def test_an_empty_batch_has_zero_gradients(device):
    siblings = Siblings("nf4", device)
    results = siblings.results(siblings.shared, siblings.input(0, 4), (0.5, 0.0, 0.0))
    assert [y.shape for y in results[:3]] == [(0, 4, 128), (0, 4, 64), (0, 4, 64)]
    assert not any(gradient.any() for gradient in results[3:])


def test_second_derivatives(device):
    siblings = Siblings("nf4", device, ranks=(8, 0, 4), dtype=FP32)
    x = siblings.input(3)

    def penalty_gradients(function):
        loss = sum(y.square().sum() for y in function(x))
        [dx] = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, *siblings.factors))

    for got, want in zip(*map(penalty_gradients, (siblings.shared, siblings.exact)), strict=True):
        assert relative_error(got, want) < 1e-5


def test_recomputation_stops_before_the_matmul(device):
    siblings = Siblings("nf4", device)
    x = siblings.input(3)
    want = siblings.results(siblings.shared, x)
    with backends.record() as plain:
        siblings.results(siblings.shared, x)
    with backends.record() as checkpointed:
        got = siblings.results(lambda x: checkpoint(siblings.shared, x, use_reentrant=False), x)
    assert checkpointed == plain
    assert all(map(torch.equal, got, want))


def test_a_tracer_sees_an_operator_for_each_layer(device):
    siblings = Siblings("nf4", device)
    x = siblings.input(3)
    with torch.utils.flop_counter.FlopCounterMode(display=False), backends.record() as launched:
        got = siblings.shared(x)
    assert [kernel for kernel, _ in launched].count("matmul") == 3
    assert all(map(torch.equal, got, siblings.alone(x)))


def test_rotated_int8_is_kept_when_it_is_asked_for():
    siblings = Siblings("nf4", torch.device("cpu"))
    x = siblings.input(5)
    got, want = (siblings.results(f, x, matmul="int8") for f in (siblings.shared, siblings.alone))
    assert all(map(torch.equal, got[:3], want[:3]))
    assert_close(got[3:], want[3:])


def test_a_gpu_rotates_a_shared_input_once(fresh_dispatcher, monkeypatch):
    """An H100's plans, with torch in the place of their kernels."""
    siblings, launched = Siblings("nf4", torch.device("cpu"), adapter_dtype=FP16), []

    def kernel(spec):
        name, twin = dispatcher.preview(spec).backend, bind_torch(spec)
        entry = spec.kernel, name, len(spec.segments)
        return Kernel(name, lambda *operands: launched.append(entry) or twin(*operands))

    monkeypatch.setattr(dispatcher, "profile", lambda device: cards.profile("H100"))
    monkeypatch.setattr(dispatcher, "kernel", kernel)
    monkeypatch.setattr(Autotuned, "_time", lambda *_: AutotuneResult(0, "it was faster"))
    for backend in cuda, triton:
        monkeypatch.setattr(backend, "unavailable", lambda profile, forced: None)
    x = siblings.input(2048)
    got = siblings.shared(x, matmul="int8")
    assert launched == [("project", "triton", 3), ("matmul_int8", "triton", 3)]
    [sentence] = ops.autotune_results({siblings.cases[0].weight.format})
    assert "128 + 64 + 64 outputs runs in int8" in sentence
    assert all(map(torch.equal, got, siblings.alone(x, matmul="int8")))


@pytest.mark.parametrize(
    ("transposed", "activation"), [(False, None), (True, None), (False, "gelu_tanh")]
)
def test_the_torch_twins_match_the_oracle(device, transposed, activation):
    profile, dtypes = dispatcher.profile(device), ComputeDtypes.uniform(FP32)
    one = WeightSpec(
        "matmul", profile, Format("nf4", 32, 64, FP32, 64, 256), dtypes, 4, FP32, 5, FP32,
        transposed=transposed, given_xa=transposed,
    )  # fmt: skip
    matmul = WeightSpec.shared([one, one.without_adapter()], activation)
    outer = AdapterSpec("outer", profile, dtypes, 5, 48, FP32, 4, FP32, False, projects=True)
    for spec in matmul, AdapterSpec.shared([outer, outer._replace(width=16)]):
        assert self_test.disagreement(spec, bind_torch(spec)) is None
