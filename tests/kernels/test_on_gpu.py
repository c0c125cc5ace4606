"""What only a GPU can show: huge offsets, streams, threads and graph capture."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeq
from safeq import backends, ops
from safeq.backends import cuda, triton
from safeq.backends.adapter import Adapter
from safeq.weights import Format, QuantizedWeight
from tests import virtual_gpu
from tests.builders import relative_error
from tests.kernels.oracle import MANY, Case
from tests.kernels.test_groups import CHOICES, EXPERTS, Stack

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
REPEATS = 5 if virtual_gpu.MODE else 200  # a virtual device has no races that repeating would find
at_real_sizes = pytest.mark.real_gpu("the emulator would take hours at these sizes")


@at_real_sizes
@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
def test_a_huge_weight(name, kind):
    """More than 2^31 weights, made of copies of a small one."""
    case = Case(kind, GPU, shape=(1024, 4096), dtype=torch.bfloat16)
    small, copies = case.weight, 520
    tables = (
        None
        if small.tables is None
        else torch.cat([small.tables[:273], small.tables[273:].repeat(copies)])
    )
    form = small.format._replace(out_features=1024 * copies)
    huge = QuantizedWeight(form, small.data.repeat(copies), small.scales.repeat(copies), tables)
    adapter = Adapter(case.A.detach(), case.B.detach().repeat(copies, 1), 2.0)
    with safeq.use_backend(name), backends.record() as launched:
        assert torch.equal(
            ops.dequantize(huge, torch.bfloat16)[-1024:], ops.dequantize(small, torch.bfloat16)
        )
        for rows in (1, 40, 600):
            x = case.input(rows)
            y = ops.linear(x, huge, None, adapter, None)[:, -1024:]
            dy = torch.randn_like(y)
            for got, exact in zip(
                (y, *torch.autograd.grad(y, x, dy)), case.exact(x, dy), strict=False
            ):
                assert relative_error(got, exact) <= torch.finfo(torch.bfloat16).eps
    assert "torch" not in dict(launched).values()


@at_real_sizes
@pytest.mark.parametrize("shape", [(4096, 128), (128, 4096)], ids=str)
def test_a_huge_batch(shape):
    """More than 2^31 activations, of which only the last rows are not zero."""
    case = Case("nf4", GPU, shape=shape, dtype=torch.bfloat16)
    x, dy = (
        torch.zeros(2**19 + 64, width, dtype=torch.bfloat16, device=GPU) for width in shape[::-1]
    )
    x[-64:].normal_(), dy[-64:].normal_()
    torch.manual_seed(5)
    y, dx, dA, dB, _ = case.results(lambda x: case.ours(x, 1e-9), x.requires_grad_(), dy)
    for got, exact in zip((y[-64:], dx[-64:], dA, dB), case.exact(x[-64:], dy[-64:]), strict=True):
        assert relative_error(got, exact) <= torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("rows", [1, 40, MANY])
@pytest.mark.parametrize("backend", ["cuda", "triton", "torch"], indirect=True)
def test_a_side_stream(backend, rows):
    case = Case("nf4_nested", GPU)
    x = case.input(rows)
    *want, dy = case.results(case.ours, x)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would read zeros
        got = case.results(case.ours, late.copy_(x.detach()).requires_grad_(), dy)
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, want))


def test_two_threads():
    def repeats(case, x, want):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(case.ours(x), want) for _ in range(REPEATS))

    cases = [Case("nf4_nested", GPU, dtype=torch.bfloat16), Case("int8", GPU, shape=(256, 512))]
    inputs = [case.input(rows) for case, rows in zip(cases, (3, 100), strict=True)]
    wanted = [case.ours(x) for case, x in zip(cases, inputs, strict=True)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(repeats, cases, inputs, wanted))


@pytest.mark.real_gpu("virtual kernels never overlap")
@pytest.mark.parametrize("rows", [1, 16, 40, 256, 600])
@pytest.mark.parametrize("rank", [0, 16])
def test_a_chain_of_overlapping_kernels_replays_exactly(rows, rank):
    """Each kernel starts before the one ahead ends, in memory that the chain keeps reusing."""
    case = Case("nf4_nested", GPU, shape=(4096, 4096), dtype=torch.bfloat16)
    adapter = Adapter(case.A.detach(), case.B.detach(), 1.0) if rank else None

    def chain(x, between=lambda: None):
        for _ in range(8):
            x = ops.linear(x, case.weight, None, adapter, None)
            between()
        return x

    static, graph = case.input(rows).detach(), torch.cuda.CUDAGraph()
    chain(static)
    with backends.record() as launched, torch.cuda.graph(graph):
        out = chain(static)
    assert {backend for _, backend in launched} == {"cuda"}
    for _ in range(20):
        want = chain(static.normal_(), torch.cuda.synchronize)
        graph.replay()
        assert torch.equal(out, want)
        assert torch.equal(chain(static), want)


@pytest.mark.usefixtures("fresh_dispatcher")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [1, 9, 40, 1000])
def test_experts_replay_under_new_routings(tokens, transposed, monkeypatch):
    """Only bfloat16 reaches torch's grouped kernel. Two experts leave one of its launches empty."""
    for backend in cuda, triton:  # or experts this narrow would be fused at every length
        monkeypatch.setattr(backend.tuning, "NARROW_EXPERT", 0)
    fused = tokens < 1000
    if not (fused or backends.dispatcher.profile(GPU).grouped_matmul_on_device):
        pytest.skip("torch's grouped product reads the routing on the host")

    def routing(experts):
        return torch.rand(tokens, experts, device=GPU).topk(CHOICES).indices

    stack, choices = Stack(GPU, dtype=torch.bfloat16, transposed=transposed), routing(EXPERTS)
    stack.assert_right(choices)
    x, graph = stack.random(tokens, stack.inputs, dtype=stack.dtype), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with backends.record() as launched, torch.cuda.graph(graph):
            out = stack.ours(x, choices)
        assert (("matmul", "cuda") if fused else ("scatter", "triton")) in launched
        for experts in (EXPERTS, 2) * (REPEATS // 40 or 1):
            choices.copy_(routing(experts))
            x.normal_()
            graph.replay()
            assert relative_error(out, stack.exact(x, choices)) <= torch.finfo(stack.dtype).eps
            assert torch.equal(out, stack.ours(x, choices))


def test_nothing_synchronizes_or_stays_allocated():
    case = Case("nf4_nested", GPU)
    inputs = [case.input(rows) for rows in (1, 40, MANY)]

    def run():
        for x in inputs:
            for dropout in (0.0, 0.1):
                torch.autograd.grad(case.ours(x, dropout).sum(), (x, case.A, case.B))

    run()
    gc.collect()  # or earlier tests' tensors may be freed in between
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@at_real_sizes
@pytest.mark.parametrize(
    "shape", [(4096, 4096), (14336, 4096), (1024, 4096), (4096, 14336)], ids=str
)
@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_zero_adapter_changes_no_bit_at_real_sizes(shape, x_dtype):
    form = Format("int8", *shape, torch.float32)
    data = torch.randint(-127, 128, shape, dtype=torch.int8, device=GPU)
    weight = QuantizedWeight(form, data.flatten(), torch.rand(shape[0], device=GPU))
    A, B = torch.randn(16, shape[1], device=GPU), torch.zeros(shape[0], 16, device=GPU)
    for rows in (1, 30, 300, 600, 1000, 1700, 3333, 8192):
        x = torch.randn(rows, shape[1], device=GPU, dtype=x_dtype)
        bare = ops.linear(x, weight, None, None, torch.bfloat16)
        for dropout in (0.0, 0.1):
            adapted = ops.linear(x, weight, None, Adapter(A, B, 1.0, dropout), torch.bfloat16)
            assert torch.equal(adapted, bare), (rows, dropout)
