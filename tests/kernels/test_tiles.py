"""Every compiled kernel at its edges, whether or not the tuning would choose it there."""

import itertools

import pytest
import torch

from safeq.backends import cuda, dispatcher, oracle, self_test
from safeq.backends.cuda.tuning import GATED_GEMV_TILES, GEMV_TILES, GROUPED_GEMV_TILES, TILINGS
from safeq.backends.launch import Groups
from safeq.backends.native import Tile, Variant
from safeq.backends.oracle import Samples
from safeq.backends.specs import ComputeDtypes, Grouping
from safeq.backends.specs.weight import ACTIVATIONS, WeightSpec
from safeq.weights import Format
from tests.builders import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = {
    "nested": Format("custom", 0, 0, FP32, 64, 256),
    "single": Format("custom", 0, 0, FP32, 128),
    "int8": Format("int8", 0, 0, FP32),
}
FORMATS_AND_DTYPES = [*itertools.product(FORMATS, [BF16, FP16]), ("nested 32", BF16)]
# As MXFP4 is, and int4. A blocksize is no template argument, so one dtype covers it.
FORMATS["nested 32"] = Format("custom", 0, 0, FP32, 32, 256)
FORMATS["single 32"] = Format("custom", 0, 0, FP32, 32)
MATMULS = [
    *((tile, False) for tile in GEMV_TILES),
    *((tiling.tile, False) for tiling in TILINGS),
    *((tiling.tile, True) for tiling in TILINGS if tiling.transposes),
]
GROUPED_MATMULS = [
    *((tile, False) for tile in GROUPED_GEMV_TILES),
    *((tiling.tile, False) for tiling in TILINGS if tiling.groups),
    *((tiling.tile, True) for tiling in TILINGS if tiling.groups and tiling.transposes),
]


@pytest.fixture(params=["gpu"] if torch.cuda.is_available() else [80, 90])
def gpu(request, emulate):
    if request.param == "gpu":
        return torch.device("cuda", 0)
    emulate(request.param)
    return torch.device("cpu")


def matmul_spec(device, form, shape, dtype, rows, rank, out_dtype, transposed=False):
    weight = FORMATS[form]._replace(out_features=shape[0], in_features=shape[1])
    adapter, bias = (rank, FP32 if rank else None), None if transposed else FP32
    return WeightSpec(
        "matmul", dispatcher.profile(device), weight, ComputeDtypes.uniform(dtype), *adapter, rows,
        out_dtype, bias, transposed, given_xa=transposed,
    )  # fmt: skip


@pytest.mark.parametrize(("form", "dtype"), FORMATS_AND_DTYPES, ids=str)
@pytest.mark.parametrize(("tile", "transposed"), MATMULS, ids=str)
def test_every_cuda_tile(gpu, tile, transposed, form, dtype):
    for shape, rows, rank, splits, out_dtype in (
        ((1344, 320) if transposed else (332, 1344), 2 * tile.tokens + 3, 72, 3, dtype),
        ((64 if transposed else 301, 512), 1, 5, 1, FP32),
        ((1216, 64) if transposed else (36, 1216), 3, 8, 1, dtype),  # several panels of scales
    ):
        spec = matmul_spec(gpu, form, shape, dtype, rows, rank, out_dtype, transposed)
        variant = Variant(tile, 1 if tile in GEMV_TILES else splits, 1 if transposed else splits)
        assert self_test.disagreement(spec, cuda.bind(spec, variant)) is None


def routing(counts, unrouted=()):
    """So many rows for each expert and some for none, in random order."""
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    experts = torch.cat([experts, torch.tensor(unrouted, dtype=torch.long)])
    return Groups(len(counts), experts[torch.randperm(len(experts))].int())


def assert_grouped_matmul(spec, variant, groups):
    """Row by row, since one wrong row of many would hide in the whole result's error."""
    spec = spec._replace(rows=len(groups.experts), groups=Grouping.of(groups))
    device = spec.profile.device
    on_device = Groups(groups.size, *(t if t is None else t.to(device) for t in groups[1:]))
    [launch], [on_cpu] = (Samples(d).operands(spec) for d in (device, torch.device("cpu")))
    cuda.bind(spec, variant)(launch._replace(groups=on_device))
    exact = oracle.reference(spec, on_cpu._replace(groups=groups))
    out, routed = (
        launch.segments[0].out.cpu(),
        (groups.experts >= 0) & (groups.experts < groups.size),
    )
    assert not out[~routed].any()
    for got, want in zip(out[routed], exact[routed], strict=True):
        assert relative_error(got, want) <= 2 * torch.finfo(spec.dtypes.input).eps


@pytest.mark.parametrize(("form", "dtype"), FORMATS_AND_DTYPES, ids=str)
@pytest.mark.parametrize(("tile", "transposed"), GROUPED_MATMULS, ids=str)
def test_every_cuda_tile_with_row_groups(gpu, tile, transposed, form, dtype):
    full, busy = tile.tokens, 2 * tile.tokens + 3
    for shape, groups, rank, splits, out_dtype in (
        # Empty experts, a busy one, whole and ragged tiles, and more than a tile of no expert.
        ((192, 320), routing([0, busy, 0, 1, full, 0], [-1, 6] * full).sorted(), 40, 3, dtype),
        # Scales that start anywhere in a second-level block. Each token has three rows.
        ((70, 192), routing([full - 1, 2 * full + 1, 0, 3]).sorted(), 5, 1, FP32),
        ((38, 64), routing([2, 0, 0, 1], [-1, 4, 99]), 8, 1, dtype),
        ((38, 64), routing([1, *[0] * 62, 2, 0, 1, 0, 1]).sorted(), 0, 1, dtype),  # more than lanes
        ((38, 64), routing([0, 0, 0, 0], [-1, -1]).sorted(), 3, 1, dtype),
    ):  # fmt: skip
        shape = (-(-shape[0] // 64) * 64, shape[1]) if transposed else shape
        spec = matmul_spec(gpu, form, shape, dtype, 0, rank, out_dtype, transposed)
        variant = Variant(tile, 1 if tile in GEMV_TILES else splits, 1 if transposed else splits)
        assert_grouped_matmul(spec._replace(bias_dtype=FP32), variant, groups)


def test_an_expert_too_wide_to_take_its_features_first(gpu):
    spec = matmul_spec(gpu, "single 32", (33 * 128, 64), FP16, 0, 0, FP16)
    assert_grouped_matmul(spec, Variant(TILINGS[0].tile), routing([33, 2]).sorted())


def segment_specs(gpu, form, dtype, segments, rows, out_dtype, transposed=False):
    """Each segment is its width, its rank and whether it has a bias."""
    for width, rank, biased in segments:
        spec = matmul_spec(gpu, form, (width, 320), dtype, rows, rank, out_dtype, transposed)
        spec = spec._replace(bias_dtype=spec.bias_dtype if biased else None)
        yield spec if rank else spec.without_adapter()


def outputs_alone(spec, variant, launch):
    """Of each segment in a launch of its own."""
    for own_spec, own in zip(spec.each(), launch.each(), strict=True):
        out = torch.empty_like(own.segments[0].out)
        cuda.bind(own_spec, variant)(own.with_segment(out=out))
        yield out


SHARING = pytest.mark.parametrize(("form", "dtype"), [("nested 32", BF16), ("int8", FP16)], ids=str)


@SHARING
@pytest.mark.parametrize("tile", [tile for tile, back in MATMULS if not back], ids=str)
def test_segments_give_the_bits_of_separate_launches(gpu, tile, form, dtype):
    ragged = tile.features + 6
    for segments, rows, splits, out_dtype, given_xa in (
        ([(ragged, 20, True), (8, 0, True), (38, 8, False)], tile.tokens + 1, 2, dtype, False),
        ([(12, 0, False), (ragged, 40, True)], 2, 1, FP32, False),
        ([(8, 3, False), (16, 16, False), (8, 0, False)], 3, 3, dtype, True),
    ):
        spec = WeightSpec.shared([*segment_specs(gpu, form, dtype, segments, rows, out_dtype)])
        spec = spec._replace(given_xa=given_xa)
        variant = Variant(tile, 1 if tile in GEMV_TILES else splits, 1 if given_xa else splits)
        [launch], [on_cpu] = (Samples(d).operands(spec) for d in (gpu, torch.device("cpu")))
        cuda.bind(spec, variant)(launch)
        alone, exact = outputs_alone(spec, variant, launch), oracle.reference(spec, on_cpu)
        for segment, same, want in zip(launch.segments, alone, exact, strict=True):
            assert torch.equal(segment.out, same)
            assert relative_error(segment.out.cpu(), want) <= 2 * torch.finfo(dtype).eps


@SHARING
@pytest.mark.parametrize("tile", [*GATED_GEMV_TILES, TILINGS[0].tile, TILINGS[1].tile], ids=str)
def test_the_gated_activation_rounds_as_separate_operations_do(gpu, tile, form, dtype):
    for activation, ranks, width, rows, out_dtype in (
        ("silu", (8, 20), tile.features + 4, tile.tokens + 1, dtype),
        ("gelu_tanh", (0, 8), 38, 3, dtype),
        ("gelu_tanh", (5, 0), 8, 1, FP32),
    ):
        segments = [(width, rank, rank != 8) for rank in ranks]
        each = [*segment_specs(gpu, form, dtype, segments, rows, out_dtype)]
        spec = WeightSpec.shared(each, activation)
        variant = Variant(tile, 1 if tile in GEMV_TILES else 2, 2)
        assert self_test.disagreement(spec, cuda.bind(spec, variant)) is None
        [launch] = Samples(gpu).operands(spec)
        cuda.bind(spec, variant)(launch)
        gate, up = (out.cpu() for out in outputs_alone(spec, variant, launch))
        want = ACTIVATIONS[activation](gate.double()).to(out_dtype) * up
        # Leaving a rounding out would give a third of an epsilon. An exponential has its own error.
        limit = 1e-6 if out_dtype == FP32 else torch.finfo(dtype).eps / 20
        assert relative_error(launch.segments[0].out.cpu(), want) <= limit


@SHARING
@pytest.mark.parametrize("tile", [tile for tile, back in MATMULS if back], ids=str)
def test_transposed_segments_are_summed(gpu, tile, form, dtype):
    for segments, rows, splits, out_dtype in (
        ([(256, 40, False), (64, 0, False), (128, 5, False)], tile.tokens + 1, 4, dtype),
        ([(64, 0, False), (64, 8, False)], 2, 2, FP32),
        ([(64, 8, False), (192, 72, False), (64, 8, False)], 3, 16, dtype),  # more than steps
    ):
        each = [*segment_specs(gpu, form, dtype, segments, rows, out_dtype, transposed=True)]
        spec = WeightSpec.shared(each)
        assert self_test.disagreement(spec, cuda.bind(spec, Variant(tile, splits))) is None


def test_a_launch_that_no_kernel_can_finish_is_refused(emulate):
    emulate(80)
    gpu = torch.device("cpu")
    segments, tiled = [(64, 0, False)] * 2, TILINGS[1].tile
    forward, back = (
        [*segment_specs(gpu, "int8", FP16, segments, 1, FP16, t)] for t in (False, True)
    )
    [ungated] = set(GEMV_TILES) - set(GATED_GEMV_TILES)
    for spec, tile, message in (
        (WeightSpec.shared(forward, "silu"), ungated, "applies no activation"),
        (WeightSpec.shared(forward, "silu"), tiled, "only after split-K"),
        (WeightSpec.shared(back), tiled, "a split for each segment"),
    ):
        with pytest.raises(RuntimeError, match=message):
            cuda.bind(spec, Variant(tile))(*Samples(gpu).operands(spec))


@pytest.mark.parametrize("rank", [3, 32, 104])
@pytest.mark.parametrize("form", FORMATS)
def test_the_cuda_fold(gpu, form, rank):
    weight = FORMATS[form]._replace(out_features=333, in_features=576)
    spec = WeightSpec(
        "fold", dispatcher.profile(gpu), weight, ComputeDtypes.uniform(FP16), rank, FP32
    )
    assert self_test.disagreement(spec, cuda.bind(spec, Variant(Tile(256)))) is None
