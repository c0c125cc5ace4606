"""The frozen matmul in rotated int8: Triton's kernels, their twin in torch, and their promises."""

from functools import partial

import pytest
import torch

import safeq
from safeq import backends, ops
from safeq.backends import dispatcher, dropout, self_test, triton
from safeq.backends.adapter import Adapter
from safeq.backends.oracle import Samples
from safeq.backends.specs import ComputeDtypes, bind_torch
from safeq.backends.specs.weight import WeightSpec, rotated_matmul
from safeq.backends.triton import tuning
from safeq.weights import Format, dequantize, rotation
from tests.builders import autocast_as_on_cuda, relative_error
from tests.kernels.conftest import TRITON
from tests.kernels.oracle import Case

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROUNDING = 0.015  # each operand's error is about 3 / 127 / sqrt(12) of its size
TILED = "col32", "col_turing", "col_ampere"
FORMATS = {
    "nf4 nested": Format("nf4", 136, 320, BF16, 64, 256),
    "fp4": Format("fp4", 128, 256, FP16, 128),
    "odd sizes": Format("nf4", 75, 101, BF16, 64),
    "custom": Format("custom", 72, 96, BF16, 32),
    "int8": Format("int8", 130, 200, FP32),
    **{name: Format("int8", 70, 100, FP32, layout=name) for name in TILED},
}


@pytest.fixture(params=[TRITON, "torch"])
def run(request, device, fresh_dispatcher, monkeypatch):
    """Forces the backend, and has int8 take every call, as it does on a CPU."""
    if device.type == "cuda":
        if request.param == "torch":
            pytest.skip("the twin does not serve GPUs")
        monkeypatch.setattr(ops.planning.MatmulRequest, "_int8_or_usual", first_tile)
    with safeq.use_backend(request.param), backends.record() as launched:
        yield launched
    assert ("matmul_int8", request.param) in launched


def first_tile(request, spec, kernels):
    return request._int8(spec, kernels, 0)


def spec_for(device, form, transposed=False, **more):
    dtypes = ComputeDtypes.uniform(FP16)
    return WeightSpec(
        "matmul_int8", dispatcher.profile(device), form, dtypes, rows=37, out_dtype=FP32,
        transposed=transposed,
    )._replace(**more)  # fmt: skip


def assert_same_rounding(found, twin):
    """Sums in another order may move a value that lies on a tie."""
    (integers, scales), (twin_integers, twin_scales) = found, twin
    width = twin_integers.shape[1]
    differences = (integers[:, :width] - twin_integers).abs()
    assert differences.max() <= 1 and differences.mean() < 1e-3
    assert not integers[:, width:].any()
    torch.testing.assert_close(scales, twin_scales, rtol=1e-6, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_is_rounded_as_by_the_twin(device, name, transposed):
    from safeq.backends.triton.launchers import rotate_weight

    spec = spec_for(device, FORMATS[name], transposed)
    weight = Samples(device).weight(spec.format)
    dense = dequantize(weight, FP16)
    found = rotate_weight(spec, tuning.rotated_tiles(spec))(weight)
    assert_same_rounding(found, rotation.rounded(dense.T if transposed else dense))


@pytest.mark.parametrize("width", [7, 576, 2**14, 2**14 + 101])
def test_activations_are_rounded_as_by_the_twin(device, width):
    from safeq.backends.triton.launchers import rotate_rows

    spec = spec_for(device, Format("int8", 8, width, FP32))
    x = (torch.randn(4, width) * torch.tensor([[1], [0], [1e-3], [5e3]])).to(device, FP16)
    tiles = tuning.rotated_tiles(spec)
    assert tiles.whole_rows == (width <= 2**14)
    assert_same_rounding(rotate_rows(spec, tiles)(x), rotation.rounded(x))


@pytest.mark.parametrize(("rank", "transposed"), [(0, False), (5, True), (70, False)])
def test_every_tile_matches_the_others_the_twin_and_the_oracle(device, rank, transposed):
    spec = spec_for(device, FORMATS["nf4 nested"], transposed, rows=261, bias_dtype=FP16)
    if rank:
        spec = spec._replace(rank=rank, factor_dtype=FP32, given_xa=True)
    tiles = [spec._replace(tile=tile) for tile in range(len(tuning.INT8_TILES))]
    results = []
    for launch in [*(triton.bind(s, triton.choose(s)) for s in tiles), bind_torch(spec)]:
        results += self_test.results(launch, Samples(device).operands(spec))
    # The integers' sums are exact in any order, and the adapter's are not.
    assert max(relative_error(r, results[0]) for r in results[1:-1]) <= (1e-7 if rank else 0)
    assert relative_error(results[0], results[-1]) < 2e-4
    assert self_test.disagreement(spec, bind_torch(spec)) is None


def test_the_twin_sums_exactly_past_float32():
    n, k = 3, 64 * 300
    signs = rotation.hadamard(torch.ones(1)).sum(0).repeat(k // 64)  # which rotate to all ones
    form = Format("int8", n, k, FP32)
    weight = safeq.QuantizedWeight(form, signs.repeat(n).to(torch.int8), torch.full((n,), 127.0))
    spec = spec_for(torch.device("cpu"), form)
    found = rotated_matmul(spec, signs[None], weight, None)
    assert found.tolist() == [[pytest.approx(k, rel=2e-7)] * n]


@pytest.mark.parametrize("adapter_dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize("kind", ["nf4_nested", "fp4", "int8"])
def test_only_the_frozen_product_loses_accuracy(run, device, kind, adapter_dtype):
    case = Case(kind, device, bias=True, rank=20, adapter_dtype=adapter_dtype)
    x = case.input(50)
    *found, dy = case.results(partial(case.ours, matmul="int8"), x)
    errors = [relative_error(*pair) for pair in zip(found, case.exact(x, dy), strict=True)]
    assert all(1e-3 < error < ROUNDING for error in errors[:2]), errors
    assert max(errors[2:]) <= torch.finfo(FP16).eps, errors


@pytest.mark.parametrize("autocast", [None, BF16])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_other_dtypes_and_autocast(dtype, autocast):
    case = Case("nf4", "cpu", dtype=dtype)
    x = case.input(20)
    with autocast_as_on_cuda("cpu", autocast), backends.record() as launched:
        usual, y = case.ours(x), case.ours(x, matmul="int8")
    *found, dy = case.results(lambda x: y, x)
    assert ("matmul_int8", "torch") in launched and y.dtype == usual.dtype
    assert max(map(relative_error, found, case.exact(x, dy))) < ROUNDING


def test_dropout_falls_on_the_adapter_alone(run, device):
    case = Case("nf4", device, adapter_dtype=FP16)
    x = case.input(40)
    torch.manual_seed(5)
    *found, dy = case.results(partial(case.ours, dropout=0.3, matmul="int8"), x)
    torch.manual_seed(5)
    mask = dropout.Mask(dropout.draw(x, 0.3, dispatcher.mask_kind(device)), 0.3)
    exact = case.exact(x, dy, mask.factors(x.double()) / 0.7)
    errors = list(map(relative_error, found, exact))
    assert max(errors[:2]) < ROUNDING and max(errors[2:]) <= torch.finfo(FP16).eps, errors


def test_int8_backward_changes_only_the_inputs_gradient(run, device):
    case = Case("nf4", device, bias=True)
    x = case.input(33)
    y, dx, dA, dB, _ = case.results(case.ours, x)
    found = case.results(partial(case.ours, matmul="int8-backward"), x)
    assert torch.equal(found[0], y) and torch.equal(found[2], dA) and torch.equal(found[3], dB)
    assert 1e-3 < relative_error(found[1], dx) < ROUNDING


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_stays_so_in_its_row_alone(run, device, value):
    case = Case("nf4", device)
    x = case.input(4)
    dy = torch.randn(4, 128).to(x)
    dy[1, 70], dy[2] = value, 0
    [dx] = torch.autograd.grad(ops.linear(x, case.weight, None, None, None, "int8"), x, dy)
    assert not dx[1].isfinite().any() and dx[[0, 3]].isfinite().all() and not dx[2].any()


def test_tiny_gradients_keep_their_accuracy():
    case = Case("nf4", "cpu", dtype=BF16)
    x = case.input(8)
    dy = 1e-30 * torch.randn(8, 128, dtype=BF16)
    dx = case.results(partial(case.ours, matmul="int8"), x, dy)[1]
    assert relative_error(dx * 1e30, case.exact(x, dy)[1] * 1e30) < ROUNDING


def test_a_row_does_not_depend_on_the_others(run, device):
    case = Case("nf4", device, bias=True)
    x = case.input(140).detach()
    layer = partial(ops.linear, weight=case.weight, bias=case.bias, adapter=None)
    among_all = layer(x, compute_dtype=None, matmul="int8")
    x[1:] *= 1000
    for rows in (1, 9):
        assert torch.equal(layer(x[:rows], compute_dtype=None, matmul="int8")[0], among_all[0])


@pytest.mark.parametrize("adapter_dtype", [FP16, FP32], ids=str)
def test_a_new_adapter_changes_no_bit(run, device, adapter_dtype):
    case = Case("nf4", device, bias=True, adapter_dtype=adapter_dtype)
    x, new = case.input(21), Adapter(case.A, torch.zeros_like(case.B), 6.0)
    with_it, without = (ops.linear(x, case.weight, case.bias, a, None, "int8") for a in (new, None))
    assert torch.equal(with_it, without)


def test_an_outlier_does_not_drown_its_row(run, device):
    case = Case("int8", device, shape=(64, 256))
    x = case.input(16).detach()
    x[:, 3] = 100
    case.weight.data.view(64, 256)[:, 3] = case.dense[:, 3] = 0
    y = ops.linear(x, case.weight, None, None, None, "int8")
    assert relative_error(y, x.double() @ case.dense.T) < 0.07  # 0.23 without the rotation


def test_bytes_that_change_in_place_are_followed(run, device):
    case = Case("nf4", device)
    x = case.input(5).detach()
    before = ops.linear(x, case.weight, None, None, None, "int8")
    case.weight.scales.data.mul_(4)
    assert relative_error(ops.linear(x, case.weight, None, None, None, "int8"), 4 * before) < 1e-3


def test_compiled_code_gives_the_same_bits():
    case = Case("nf4", "cpu")
    x, eager = case.input(2, 10), partial(case.ours, matmul="int8")
    compiled = torch.compile(lambda x: eager(x), fullgraph=True, backend="aot_eager")
    for got, want in zip(case.results(compiled, x), case.results(eager, x), strict=True):
        assert torch.equal(got, want)
