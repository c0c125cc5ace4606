"""Every compiled kernel at its edges, whether or not the tuning would choose it there."""

import pytest
import torch

from safeq.backends import cuda, dispatcher, oracle, self_test
from safeq.backends.cuda.tuning import GEMV_TILES, GROUPED_GEMV_TILES, TILINGS
from safeq.backends.launch import Groups
from safeq.backends.native import Tile, Variant
from safeq.backends.oracle import Samples
from safeq.backends.specs import ComputeDtypes, Grouping
from safeq.backends.specs.weight import WeightSpec
from safeq.weights import Format
from tests.builders import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = {
    "nested": Format("custom", 0, 0, FP32, 64, 256),
    "single": Format("custom", 0, 0, FP32, 128),
    "int8": Format("int8", 0, 0, FP32),
}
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


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("form", FORMATS)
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


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("form", FORMATS)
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


@pytest.mark.parametrize("rank", [3, 32, 104])
@pytest.mark.parametrize("form", FORMATS)
def test_the_cuda_fold(gpu, form, rank):
    weight = FORMATS[form]._replace(out_features=333, in_features=576)
    spec = WeightSpec(
        "fold", dispatcher.profile(gpu), weight, ComputeDtypes.uniform(FP16), rank, FP32
    )
    assert self_test.disagreement(spec, cuda.bind(spec, Variant(Tile(256)))) is None
