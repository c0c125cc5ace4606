"""Triton's kernels alone against the oracle: segments, DoRA, transposition, and blocks of 32."""

import itertools
from functools import partial

import pytest
import torch

from safeq.backends import dispatcher, oracle, self_test, triton
from safeq.backends.dropout import Mask
from safeq.backends.launch import Launch
from safeq.backends.oracle import Samples
from safeq.backends.specs import ComputeDtypes, Grouping
from safeq.backends.specs.adapter import AdapterSpec
from safeq.backends.specs.dora import ScaleSpec
from safeq.backends.specs.moe import TransposeSpec
from safeq.backends.specs.weight import ACTIVATIONS, WeightSpec
from safeq.backends.triton import tuning
from safeq.weights import Format, int4, mxfp4
from tests.builders import relative_error
from tests.kernels.cards import profile

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HALF = ComputeDtypes.uniform(FP16)
NESTED = Format("nf4", 0, 256, FP16, 64, 256)


@pytest.fixture
def gpu(device):
    return dispatcher.profile(torch.empty(0, device=device).device)  # with its index


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that are launched."""
    from safeq.backends.triton.compiled import Compiled

    names, launch = [], Compiled.__call__

    def noting(self, *arguments):
        names.append(self.kernel.__name__.removesuffix("_kernel"))
        launch(self, *arguments)

    monkeypatch.setattr(Compiled, "__call__", noting)
    return names


def assert_right(spec, variant=None, change=lambda *operands: operands, limit=None):
    """Each result is within its dtype's epsilon of the oracle's."""
    variant = variant or triton.choose(spec)
    assert not isinstance(variant, str), variant
    operands, on_cpu = (
        change(*Samples(device).operands(spec))
        for device in (spec.profile.device, torch.device("cpu"))
    )
    exact = self_test._tensors(oracle.reference(spec, *on_cpu))
    found = self_test.results(triton.bind(spec, variant), operands)
    limit = limit or max(1e-6, *(torch.finfo(dtype).eps for dtype in spec.dtypes))
    for got, want in zip(found, exact, strict=True):
        assert relative_error(got.cpu(), want) <= limit


def with_splits(spec, splits):
    tiles = triton.choose(spec._replace(activation=None) if spec.kernel == "matmul" else spec)
    if isinstance(tiles, tuning.Tile):
        return tiles._replace(splits=splits)
    return tiles._replace(tile=tiles.tile._replace(splits=splits))


# Segments


def apart(adapter, index):
    """With a scaling, a headroom and a probability that no other segment has."""
    mask = adapter.mask and Mask(adapter.mask.drawn, (0.5, 0.1, 0.75)[index])
    return adapter._replace(scaling=(0.5, 3.0, 17.0)[index], mask=mask)


def each_adapter_apart(*operands):
    *others, adapters, groups = operands
    return *others, tuple(map(apart, adapters, range(3))), groups


def each_segment_apart(launch):
    segments = tuple(
        segment._replace(adapter=segment.adapter and apart(segment.adapter, index))
        for index, segment in enumerate(launch.segments)
    )
    return (launch._replace(segments=segments),)


def adapters_spec(gpu, kernel, widths, is_a, rank=5, rows=70, **more):
    return AdapterSpec.shared(
        [AdapterSpec(kernel, gpu, HALF, rows, w, FP16, rank, FP32, is_a, **more) for w in widths]
    )


def matmul_spec(gpu, widths, ranks, biases, rows, form=NESTED, activation=None, **more):
    one = WeightSpec("matmul", gpu, form, HALF, rows=rows, out_dtype=FP16)._replace(**more)
    specs = [
        (one._replace(rank=rank, factor_dtype=FP32) if rank else one.without_adapter())._replace(
            format=form._replace(out_features=width), bias_dtype=FP16 if biased else None
        )
        for width, rank, biased in zip(widths, ranks, biases, strict=True)
    ]
    return WeightSpec.shared(specs, activation)


@pytest.mark.parametrize(
    ("widths", "is_a", "rank", "mask", "splits"),
    [
        ((200, 200, 200), True, 5, "hashed", 2),
        ((300, 1, 64), False, 5, None, 3),
        ((64, 130), False, 40, None, 1),
    ],
)
@pytest.mark.parametrize("kernel", ["project", "outer"])
def test_adapters_share_a_launch(gpu, launches, kernel, widths, is_a, rank, mask, splits):
    spec = adapters_spec(gpu, kernel, widths, is_a, rank, mask=mask)
    assert_right(spec, with_splits(spec, splits), each_adapter_apart)
    assert launches == [kernel, *["sum_splits"] * (splits > 1)]


@pytest.mark.parametrize("at_once", [False, True])
def test_gradients_and_projections_share_launches(gpu, launches, at_once):
    gpu = gpu._replace(l2_bytes=0 if at_once else 2**30)
    spec = adapters_spec(gpu, "outer", (600, 70, 256), False, projects=True)
    assert_right(spec, change=each_adapter_apart)
    assert launches == ["outer", *["project"] * (not at_once), "sum_splits"]


@pytest.mark.parametrize(
    ("form", "rows", "ranks", "biases", "splits"),
    [
        (NESTED, 1, (4, 0, 4), (False, True, True), 1),
        (NESTED._replace(kind="custom"), 19, (0, 40, 40), (True, False, False), 2),
        (Format("int8", 0, 200, FP32), 5, (0, 0, 3), (False,) * 3, 1),
        (Format("fp4", 0, 101, FP16, 64), 3, (0, 0, 0), (True,) * 3, 1),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_share_a_launch(gpu, launches, transposed, form, rows, ranks, biases, splits):
    biases = [biased and not transposed for biased in biases]
    spec = matmul_spec(
        gpu, (130, 20, 64), ranks, biases, rows, form, transposed=transposed, given_xa=transposed
    )
    assert_right(spec, with_splits(spec, splits), each_segment_apart)
    assert launches == [*["project"] * spec.projects, "matmul", *["sum_splits"] * (splits > 1)]


@pytest.mark.parametrize(("activation", "rows"), [("silu", 1), ("gelu_tanh", 19)])
def test_the_epilogue_rounds_as_separate_operations_do(gpu, launches, activation, rows):
    gated = matmul_spec(gpu, (70, 70), (4, 0), (False, True), rows, activation=activation)
    tiles, results = with_splits(gated, 1), []
    for spec in gated, gated._replace(activation=None):
        results += self_test.results(triton.bind(spec, tiles), Samples(gpu.device).operands(spec))
    found, gate, up = results
    expected = ACTIVATIONS[activation](gate.float()).half() * up
    # Two implementations of the activation may round a tie apart.
    assert relative_error(found, expected) < torch.finfo(FP16).eps / 8
    assert launches == ["project", "matmul"] * 2


def test_a_zero_adapter_changes_no_bit_of_a_shared_launch(gpu):
    spec = matmul_spec(gpu, (130, 20, 64), (4, 0, 4), (True,) * 3, 19)
    [launch], bare = Samples(gpu.device).operands(spec), spec.without_adapter()
    for segment in launch.segments[::2]:
        segment.adapter.B.zero_()
    segments = tuple(s._replace(adapter=None, out=torch.empty_like(s.out)) for s in launch.segments)
    found = self_test.results(triton.bind(spec, triton.choose(spec)), (launch,))
    without = (launch._replace(segments=segments),)
    expected = self_test.results(triton.bind(bare, triton.choose(bare)), without)
    assert all(map(torch.equal, found, expected))


def test_int8_matmuls_rotate_their_input_once(gpu, launches):
    spec = matmul_spec(
        gpu, (130, 20), (4, 0), (False, True), 37, kernel="matmul_int8", given_xa=True
    )
    assert_right(spec, change=each_segment_apart)
    assert launches.count("rotate_rows") == 1 and launches.count("matmul_int8") == 2


def test_what_no_shared_launch_takes_is_declined():
    gpu = profile("A100")
    narrow = NESTED._replace(in_features=4096)
    gated = matmul_spec(gpu, (64, 64), (0, 0), (0, 0), 8, narrow, "silu")
    assert "split" in triton.choose(gated)
    assert "differ in rank" in triton.choose(matmul_spec(gpu, (64, 64), (4, 8), (0, 0), 8))
    back = matmul_spec(gpu, (64, 64), (0, 0), (0, 0), 8, kernel="matmul_int8", transposed=True)
    assert "only the rotation" in triton.choose(back)


# DoRA


@pytest.mark.parametrize("bias_dtype", [None, FP32], ids=str)
@pytest.mark.parametrize("z_dtype", [FP16, FP32], ids=str)
def test_scale(gpu, launches, z_dtype, bias_dtype):
    spec = ScaleSpec("scale", gpu, 515, z_dtype, FP16, bias_dtype, rows=11)
    assert_right(spec, limit=torch.finfo(FP16).eps / 2)
    assert launches == ["scale"]


@pytest.mark.parametrize(("rows", "sums"), [(16, 0), (17, 1), (600, 1)])
def test_scale_back_under_a_loss_scale(gpu, launches, rows, sums):
    spec = ScaleSpec("scale_back", gpu, 300, FP16, FP16, rows=rows)
    assert_right(spec, change=lambda dy, z, dora_scale: (dy * 6e4, z * 100, dora_scale))
    assert launches == ["scale_back", *["sum_splits"] * sums]


@pytest.mark.parametrize("splits", [1, 2, 7])
def test_norms_split_their_sums(gpu, splits):
    form = Format("nf4", 70, 330, FP32, 64, 256)
    spec = WeightSpec("norms", gpu, form, ComputeDtypes.uniform(FP32), 20, FP32)
    assert_right(spec, with_splits(spec, splits), limit=2e-7)


@pytest.mark.parametrize("shape", [(1024, 4096), (4096, 14336), (14336, 4096)], ids=str)
def test_norms_fill_the_device(shape):
    gpu, form = profile("H100"), Format("nf4", *shape, BF16, 64, 256)
    tile = triton.choose(WeightSpec("norms", gpu, form, ComputeDtypes.uniform(BF16), 16, FP32))
    assert shape[0] // tile.rows * tile.splits >= 3 * gpu.sm_count


# Experts


@pytest.mark.parametrize("shape", [(35, 70, 5), (1, 33, 16)], ids=str)
def test_transposition_between_any_orders(gpu, shape):
    for order in itertools.permutations(range(3)):
        for orders in (order, (0, 1, 2)), ((0, 1, 2), order):
            assert_right(TransposeSpec(gpu, shape, FP32, *orders), limit=1e-30)


def experts_spec(gpu, form, experts, rows, **more):
    groups = Grouping(experts, sorted=rows > 3)
    return WeightSpec("matmul", gpu, form, HALF, 4, FP32, rows, FP16, groups=groups, **more)


@pytest.mark.parametrize("transposed", [False, True])
def test_narrow_experts_with_many_rows(gpu, transposed):
    form = NESTED._replace(out_features=70, in_features=128)
    spec = experts_spec(gpu, form, 3, 300, transposed=transposed, given_xa=transposed)
    assert triton.choose(spec).tile.rows == 128
    assert_right(spec)


def test_only_narrow_experts_are_fused_at_every_length():
    for shape, fused in ((1536, 2048), True), ((2048, 768), True), ((28672, 4096), False):
        spec = experts_spec(profile("A100"), Format("nf4", *shape, FP16, 64, 256), 128, 2**18)
        assert isinstance(triton.choose(spec), tuning.MatmulTiles) == fused


# Published formats: blocks of 32, in rows that are no multiple of most tiles


def published(kind, rows, columns, device):
    """MXFP4's tables span all of float32, and int4's scales may be negative."""
    samples = Samples(device)
    codes = samples.integers(rows * columns // 2, torch.uint8)
    if kind == "mxfp4":
        exponents = samples.integers(rows * columns // 32, torch.uint8, 112, 126).view(rows, -1)
        exponents[0, :2] = 0  # a subnormal scale
        return mxfp4.read(codes.view(rows, -1, 16), exponents)
    scales = samples.floats(rows, columns // 32, dtype=FP16, most=0.1)
    return int4.read(codes.view(torch.int32).view(rows, -1), scales, torch.tensor([rows, columns]))


def with_published(first, *others):
    """The operands, with real tables in place of the made-up ones."""
    if isinstance(first, Launch):
        segments = (s._replace(weight=with_published(s.weight)[0]) for s in first.segments)
        return (first._replace(segments=tuple(segments)),)
    return published(first.format.kind, *first.shape, first.data.device), *others


BACK = dict(transposed=True, given_xa=True)
PUBLISHED_CASES = {
    "dequantize": dict(kernel="dequantize", rank=0),
    "fold": dict(kernel="fold", rows=4096),
    "norms": dict(kernel="norms"),
    "one token": dict(rows=1),
    "forward": dict(rows=19),
    "backward": dict(rows=19, **BACK),
    "int8 forward": dict(kernel="matmul_int8", rows=5, given_xa=True),
    "int8 backward": dict(kernel="matmul_int8", rows=5, **BACK),
    "experts, one token": dict(rows=3, groups=Grouping(3, False), bias_dtype=FP16),
    "experts forward": dict(rows=9, groups=Grouping(3, True), bias_dtype=FP16),
    "experts backward": dict(rows=4, groups=Grouping(2, True), **BACK),
}


@pytest.mark.parametrize(
    ("kind", "width"),
    [("mxfp4", 96), ("int4", 160), pytest.param("mxfp4", 2880, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("case", PUBLISHED_CASES)
def test_published_formats(gpu, kind, case, width):
    form = published(kind, 10, width, gpu.device).format
    spec = WeightSpec("matmul", gpu, form, HALF, 4, FP32, out_dtype=FP16)
    spec = spec._replace(**PUBLISHED_CASES[case])
    assert_right(spec, change=with_published, limit=1e-30 if case == "dequantize" else None)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["mxfp4", "int4"])
def test_published_formats_share_a_launch(gpu, kind, transposed):
    form, more = published(kind, 1, 96, gpu.device).format, BACK if transposed else {}
    spec = matmul_spec(gpu, (96, 32), (4, 4), (False, False), 5, form, **more)
    assert_right(spec, change=with_published)


@pytest.mark.gpu
def test_one_binary_serves_every_length_and_probability(gpu):
    """Triton specializes on the integers in a tuple. The virtual device refuses a wrong binary."""
    spec = adapters_spec(gpu, "project", (256, 256), True, rank=1, mask="hashed")
    launch = triton.bind(spec, with_splits(spec, 2))
    for rows, probability in (16, 0.5), (1, 0.1), (7, 0.3):
        sized, results = spec._replace(rows=rows), []
        for device, run in (gpu.device, launch), ("cpu", partial(oracle.reference, sized)):
            ts, adapters, _ = Samples(torch.device(device)).operands(sized)
            masked = tuple(a._replace(mask=Mask(a.mask.drawn, probability)) for a in adapters)
            results.append(torch.cat(run(ts, masked, None)).cpu())
        assert relative_error(*results) <= 4 * torch.finfo(FP16).eps
