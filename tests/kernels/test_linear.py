from unittest import mock

import pytest
import torch

import safeq
from safeq import ops
from safeq.backends.adapter import Adapter
from safeq.backends.specs import weight as weight_kernels
from tests.builders import relative_error
from tests.kernels.oracle import MANY, SCALING, Case

KINDS = ["nf4", "nf4_nested", "fp4", "fp4_nested", "int8"]


def assert_path(backend, fused):
    if fused or backend.name == "torch":
        backend.assert_ran("matmul")
    else:
        assert "matmul" not in dict(backend.launched)
        assert ("fold", backend.name) in backend.launched or (
            "dequantize",
            backend.name,
        ) in backend.launched
        backend.assert_ran()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [8, 31, MANY])
def test_every_format(backend, kind, dtype, rows):
    backend.require(dtype)
    case = Case(kind, backend.device, dtype=dtype, bias=True)
    case.assert_accurate(case.input(rows))
    assert_path(backend, fused=rows < MANY)


@pytest.mark.parametrize("kind", ["nf4_nested", "int8"])
@pytest.mark.parametrize("rows", [1, 2, 9, 17, 33, 65, 130, 255])
def test_row_counts_at_the_tiles_edges(backend, kind, rows):
    shape = (4160, 2112) if backend.device.type == "cuda" else (128, 192)
    case = Case(kind, backend.device, shape=shape, bias=True)
    case.assert_accurate(case.input(rows))
    backend.assert_ran()


@pytest.mark.parametrize("kind", ["fp4", "int8"])
@pytest.mark.parametrize("rows", [1, 8, 200])
def test_float32_stays_float32(backend, kind, rows):
    case = Case(
        kind,
        backend.device,
        shape=(1024, 1024) if backend.device.type == "cuda" else (128, 192),
        dtype=torch.float32,
    )
    case.assert_accurate(case.input(rows))
    backend.assert_ran(float32=True)


@pytest.mark.parametrize("rows", [12, MANY])
@pytest.mark.parametrize("rank", [1, 7, 24, 100, 256])
def test_ranks(backend, rank, rows):
    case = Case("nf4_nested", backend.device, shape=(192, 128), rank=rank)
    case.assert_accurate(case.input(rows))
    assert_path(backend, fused=rows < MANY)


@pytest.mark.parametrize("rows", [7, 40, MANY])
@pytest.mark.parametrize(
    ("kind", "shape", "blocksize"),
    [
        ("nf4_nested", (151, 101), 64),
        ("int8", (151, 101), 64),
        ("nf4_nested", (257, 256), 64),
        ("int8", (257, 160), 64),
        ("nf4", (192, 160), 32),
        ("nf4_nested", (192, 192), 128),
        ("fp4", (128, 192), 1024),
    ],
    ids=str,
)
def test_awkward_shapes(backend, kind, shape, blocksize, rows):
    backend.require_layout(shape[1])
    case = Case(kind, backend.device, shape=shape, blocksize=blocksize, bias=True)
    x = case.input(rows)
    # Stock is no yardstick here: on a CPU it misreads blocks that straddle rows.
    *ours, dy = case.results(case.ours, x)
    for got, exact in zip(ours, case.exact(x, dy), strict=True):
        assert relative_error(got, exact) <= torch.finfo(torch.float16).eps
    backend.assert_ran()


@pytest.mark.parametrize("rows", [12, MANY])
@pytest.mark.parametrize(
    ("x_dtype", "compute", "adapter", "autocast"),
    [
        (torch.float16, torch.float16, torch.float16, None),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16, None),
        (torch.float16, torch.float32, torch.float32, None),
        (torch.float32, torch.float16, torch.float32, None),
        (torch.float16, torch.bfloat16, torch.float32, None),
        (torch.float32, torch.float16, torch.float32, torch.float16),
        (torch.float32, torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float16, torch.float16, torch.float32, torch.float16),
        (torch.bfloat16, torch.float32, torch.bfloat16, torch.bfloat16),
    ],
    ids=lambda dtype: str(dtype).removeprefix("torch."),
)
def test_mixed_dtypes(backend, x_dtype, compute, adapter, autocast, rows):
    backend.require(compute)
    backend.require(x_dtype)
    case = Case("nf4", backend.device, compute_dtype=compute, adapter_dtype=adapter)
    case.assert_accurate(case.input(rows, dtype=x_dtype), autocast)
    backend.assert_ran(float32=(autocast or compute) == torch.float32)


@pytest.mark.parametrize("rows", [12, MANY])
def test_float32_adapters_do_not_underflow_beside_float16(backend, rows):
    case = Case("nf4", backend.device)
    with torch.no_grad():
        case.B *= 1e-7
    x = case.input(rows)
    *ours, dy = case.results(case.ours, x, torch.randn(rows, 128).to(x) * 1e-3)
    for got, exact in zip(ours[2:], case.exact(x, dy)[2:], strict=True):
        assert relative_error(got, exact) <= 1e-5


@pytest.mark.parametrize("rows", [1, 5, 40, 100, MANY])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("x_dtype", [torch.float16, torch.float32], ids=str)
def test_a_zero_adapter_changes_no_bit(backend, rows, dropout, x_dtype):
    case = Case("nf4_nested", backend.device, bias=True)
    with torch.no_grad():
        case.B.zero_()
    x = case.input(rows, dtype=x_dtype)
    with torch.no_grad():
        bare = ops.linear(x, case.weight, case.bias, None, case.compute_dtype)
    assert torch.equal(case.ours(x, dropout), bare)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0, 1:-1],
        lambda x: x[..., 1:-1].transpose(0, 1),
        lambda x: x.flatten()[1 : 1 + 5 * 192].view(5, 192),
        lambda x: x[:1, :1, :192].expand(2, 3, 2, 192),
    ],
    ids=["vector", "strided", "misaligned", "expanded"],
)
def test_any_rank_and_stride(backend, view):
    case = Case("nf4", backend.device)
    x = view(torch.randn(3, 4, 194).to(backend.device, torch.float16)).requires_grad_()
    dy = torch.randn(128).to(x).expand(*x.shape[:-1], 128)
    clean = x.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
    for got, want in zip(
        case.results(case.ours, x, dy), case.results(case.ours, clean, dy.contiguous()), strict=True
    ):
        assert torch.equal(got, want)


def test_a_misaligned_weight_is_read_rightly(backend):
    case = Case("nf4", backend.device)
    x, weight = case.input(4), case.weight
    want = case.ours(x)
    shifted = torch.cat([weight.data[:2], weight.data])[2:]
    case.weight = safeq.QuantizedWeight(weight.format, shifted, weight.scales, weight.tables)
    assert torch.equal(case.ours(x), want)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_an_empty_batch(backend, dropout):
    case = Case("nf4", backend.device)
    y, dx, dA, dB, _ = case.results(lambda x: case.ours(x, dropout), case.input(2, 0))
    assert (y.shape, dx.shape) == ((2, 0, 128), (2, 0, 192))
    assert not dA.any() and not dB.any()


@pytest.mark.parametrize("kind", ["nf4_nested", "fp4"])
@pytest.mark.parametrize("name", ["bitsandbytes", "torch"])
def test_a_large_weight_is_multiplied_in_slices_on_a_cpu(name, kind, monkeypatch):
    monkeypatch.setattr(weight_kernels, "_CPU_SLICE", 50 * 192)
    case = Case(kind, torch.device("cpu"), bias=True)
    spy = mock.patch("safeq.weights.format.row_range", wraps=safeq.weights.row_range)
    with safeq.use_backend(name), spy as row_range:
        case.assert_accurate(case.input(12))
    ranges = [call.args[1:] for call in row_range.call_args_list if call.args[0] is case.weight]
    assert ranges == [(0, 50), (50, 100), (100, 128)]


def test_results_repeat(backend):
    case = Case("nf4_nested", backend.device, shape=(256, 512))
    x = case.input(50)
    for first, second in zip(case.results(case.ours, x), case.results(case.ours, x), strict=True):
        assert torch.equal(first, second)


def test_lora_linear_differentiates_bias_and_scaling(device):
    case = Case("nf4", device, dtype=torch.float32)
    x = case.input(9)
    bias, scaling = (
        torch.randn(128, device=device, requires_grad=True),
        torch.tensor(SCALING, device=device, requires_grad=True),
    )
    y = safeq.lora_linear(x, case.weight, case.A, case.B, scaling, bias=bias)
    exact = (
        x.double() @ (case.dense + scaling.double() * case.B.double() @ case.A.double()).T + bias
    )
    assert relative_error(y, exact) < 1e-6
    for got, want in zip(
        *(torch.autograd.grad(t.square().sum(), (bias, scaling)) for t in (y, exact)), strict=True
    ):
        assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda a: a | dict(x=a["x"][:, :-1]),
            ValueError,
            r"input has shape \[3, 191\].*\[\.\.\., 192\]",
        ),
        (lambda a: a | dict(x=a["x"].long()), TypeError, "input is torch.int64"),
        (lambda a: a | dict(x=a["x"].to("meta")), ValueError, "input is on meta"),
        (lambda a: a | dict(A=a["A"].T), ValueError, "A has shape"),
        (lambda a: a | dict(B=a["B"][:, :4]), ValueError, "B has shape"),
        (lambda a: a | dict(B=None), ValueError, "both A and B"),
        (lambda a: a | dict(bias=a["x"][0]), ValueError, "bias has shape"),
        (lambda a: a | dict(dropout=1.5), ValueError, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_named(device, change, error, message):
    case = Case("nf4", device)
    arguments = dict(x=case.input(3), weight=case.weight, A=case.A, B=case.B, scaling=1.0)
    with pytest.raises(error, match=message):
        safeq.lora_linear(**change(arguments))


@pytest.mark.parametrize("rows", [4, 40, MANY])
@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_float16_outliers_do_not_overflow_under_a_large_scaling(backend, rows, dropout):
    """x A^T fits float16, and so does the result, but not x A^T times the scaling."""
    case, scaling = Case("nf4", backend.device, rank=40), 24.0
    x, dy = case.input(rows), torch.full((rows, 128), 1e-3).to(backend.device, torch.float16)
    with torch.no_grad():
        case.A[0, [5, 9]], x[:2, [5, 9]] = 0.25, 1e4
        case.B *= 0.1

    @torch.autocast(backend.device.type, torch.float16)
    def layer(x):
        return ops.linear(x, case.weight, None, Adapter(case.A, case.B, scaling, dropout), None)

    *ours, _ = case.results(layer, x, dy)
    for got, exact in zip(ours, case.exact(x, dy, scaling / SCALING), strict=True):
        assert relative_error(got, exact) <= 2 * torch.finfo(torch.float16).eps


@pytest.fixture
def in_16_bits(fresh_dispatcher):
    """As on a GPU. A CPU with only AVX2 multiplies in float32, and so never folds."""
    profile = fresh_dispatcher.profile
    fresh_dispatcher.profile = lambda device: profile(device)._replace(fast_16_bit_matmul=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["cuda", "triton"], indirect=True)
def test_a_small_adapter_survives_folding(in_16_bits, backend, kind, dtype):
    """It moves a weight by a hundredth of its last bit. The identity as input shows the weight."""
    backend.require(dtype)
    case = Case(kind, backend.device, shape=(1024, 256), dtype=dtype, adapter_dtype=dtype)
    x, A, B = (
        torch.eye(256).repeat(3, 1).to(backend.device, dtype),
        case.A.detach(),
        case.B.detach(),
    )
    change = (B.double() @ A.double()).T
    scaling = float(0.02 * torch.finfo(dtype).eps * case.dense.abs().median() / change.std())
    on, off, bare = (
        ops.linear(x, case.weight, None, adapter, None)[:256].double()
        for adapter in (Adapter(A, B, scaling), Adapter(A, 0 * B, scaling), None)
    )
    kept = ((on - off) * change).sum() / change.square().sum() / scaling
    assert float(kept) == pytest.approx(1, abs=0.05)
    assert torch.equal(off, bare)
    backend.assert_ran("fold")


@pytest.mark.parametrize("backend", ["cuda", "triton"], indirect=True)
def test_folding_keeps_a_nan(in_16_bits, backend):
    case = Case("fp4", backend.device, adapter_dtype=torch.float16)
    case.B.data[3, 0] = torch.nan
    assert case.ours(case.input(MANY))[:, 3].isnan().all()
    backend.assert_ran("fold")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64], ids=str)
def test_an_input_cast_to_the_storage_dtype_is_explained(device, dtype):
    case = Case("nf4", device)
    with pytest.raises(TypeError, match=f"the input is {dtype}") as refusal:
        case.ours(case.input(2).to(dtype))
    assert ("llm_int8_skip_modules" in str(refusal.value)) == (dtype != torch.int64)
