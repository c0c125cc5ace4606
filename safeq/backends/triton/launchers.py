"""The grid, scratch memory and arguments of each Triton kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.launch import Groups, Launch
from safeq.backends.specs import Launcher, ceil_div
from safeq.backends.specs.adapter import AdapterSpec
from safeq.backends.specs.moe import CombineSpec, MoveSpec
from safeq.backends.specs.weight import WeightSpec
from safeq.backends.triton.compiled import (
    DTYPES,
    Compiled,
    dtype_constants,
    floats,
    format_constants,
    group_arguments,
    row_tiles,
    rows_and_fan_out,
    summer,
)
from safeq.backends.triton.tuning import (
    MOST_SPLITS,
    MatmulTiles,
    OuterTiles,
    RotatedTiles,
    Tile,
    pitch_of,
)
from safeq.triton_kernels.adapter import expand_kernel, outer_kernel, project_kernel
from safeq.triton_kernels.dequantize import dequantize_kernel, norms_kernel
from safeq.triton_kernels.groups import combine_kernel, move_kernel
from safeq.triton_kernels.matmul import matmul_kernel
from safeq.triton_kernels.rotated import (
    matmul_int8_kernel,
    rotate_rows_kernel,
    rotate_weight_kernel,
)
from safeq.weights import QuantizedWeight

Rounded = tuple[Tensor, Tensor]  # the integers, and each row's scale


# The adapter's kernels


def _adapter_kernel(kernel: Any, spec: AdapterSpec, tile: Tile, *more: Any) -> Compiled:
    constants = spec.width, spec.rank, spec.is_a, *dtype_constants(spec.dtypes)
    sizes = tile.rows, tile.columns, tile.ranks
    return Compiled(
        kernel, spec.profile.device, *constants, *sizes, *more, warps=tile.warps, stages=tile.stages
    )


def _operands(spec: AdapterSpec, adapter: Adapter) -> tuple[Tensor, Tensor | None, int]:
    """The factor that the spec takes, and the mask's seed and threshold."""
    factor, mask = adapter.A if spec.is_a else adapter.B, adapter.mask
    return (factor, mask.drawn, mask.threshold) if spec.mask and mask else (factor, None, 0)


def _narrowed(spec: AdapterSpec, factor: Tensor) -> Tensor:
    """Cast beforehand where every program converting it would take longer."""
    return factor.detach().to(spec.dtypes.adapter) if spec.rank > 32 and not spec.groups else factor


def _thin(spec: AdapterSpec, xa: Tensor, adapter: Adapter) -> tuple[Tensor, float]:
    """xa, and its headroom. What meets A is a gradient, which needs none."""
    if spec.dtypes.adapter == torch.float16 and not spec.is_a:
        return xa, adapter.headroom
    return _narrowed(spec, xa), 1.0


def project_in_splits(spec: AdapterSpec, tile: Tile) -> Launcher:
    """Leaves the splits' shares one below the other."""
    kernel, rank_tiles = (
        _adapter_kernel(project_kernel, spec, tile),
        ceil_div(spec.rank, tile.ranks),
    )

    def launch(t: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
        rows, fan_out = rows_and_fan_out(t, spec.width, groups)
        factor, seed, threshold = _operands(spec, adapter)
        xa = floats(spec.profile.device, tile.splits * rows, spec.rank)
        kernel(
            (row_tiles(rows, tile.rows, groups), rank_tiles, tile.splits),
            t, _narrowed(spec, factor), seed, xa, *group_arguments(groups), fan_out,
            rows, threshold, adapter.scaling, tile.splits,
        )  # fmt: skip
        return xa

    return launch


def project(spec: AdapterSpec, tile: Tile) -> Launcher:
    device = spec.profile.device
    in_splits, add_up = project_in_splits(spec, tile), summer(device, tile.splits)

    def launch(t: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
        shares = in_splits(t, adapter, groups)
        return add_up(shares, floats(device, len(shares) // tile.splits, spec.rank))

    return launch if tile.splits > 1 else in_splits


def outer(spec: AdapterSpec, tiles: OuterTiles) -> Launcher:
    tile, device, splits = tiles.tile, spec.profile.device, tiles.tile.splits
    kernel = _adapter_kernel(outer_kernel, spec, tile)
    strips, rank_tiles = ceil_div(spec.width, tile.columns), ceil_div(spec.rank, tile.ranks)
    add_splits, add_strips = summer(device, splits), summer(device, strips)
    project_apart = project(spec, tiles.projection) if tiles.projection else None

    def launch(
        t: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
    ) -> tuple[Tensor, Tensor | None]:
        rows, fan_out = rows_and_fan_out(t, spec.width, groups)
        factor, seed, threshold = _operands(spec, adapter)
        thin, headroom = _thin(spec, xa, adapter)
        gradient = torch.empty_like(factor)
        shares = floats(device, splits, spec.width, spec.rank) if splits > 1 else gradient
        at_once = spec.projects and not project_apart
        projected = floats(device, strips, rows, spec.rank) if at_once else None
        kernel(
            (strips, rank_tiles, splits if groups is None else groups.size),
            t, thin, factor, seed, shares, projected, *group_arguments(groups), fan_out,
            rows, threshold, adapter.scaling, headroom, splits,
        )  # fmt: skip
        if splits > 1:
            add_splits(shares, gradient)
        if projected is not None:
            return gradient, add_strips(projected, floats(device, rows, spec.rank))
        return gradient, project_apart(t, adapter, groups) if project_apart else None

    return launch


def expand(spec: AdapterSpec, tile: Tile) -> Launcher:
    kernel = _adapter_kernel(expand_kernel, spec, tile, spec.accumulates)
    across = ceil_div(spec.width, tile.columns)

    def launch(out: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None) -> None:
        rows = out.numel() // spec.width
        factor, seed, threshold = _operands(spec, adapter)
        thin, headroom = _thin(spec, xa, adapter)
        kernel(
            (row_tiles(rows, tile.rows, groups) * across, 1, 1),
            out, thin, _narrowed(spec, factor), seed, *group_arguments(groups),
            rows, threshold, headroom,
        )  # fmt: skip

    return launch


# The kernels that read a weight


def _weight_kernel(kernel: Any, spec: WeightSpec, tile: Tile, *more: Any) -> Compiled:
    constants = *format_constants(spec.format), spec.rank, *dtype_constants(spec.dtypes)
    return Compiled(
        kernel, spec.profile.device, *constants, *more, warps=tile.warps, stages=tile.stages
    )


def dequantize_or_fold(spec: WeightSpec, tile: Tile) -> Launcher:
    n, k = spec.format.out_features, spec.format.in_features
    kernel = _weight_kernel(
        dequantize_kernel, spec, tile, tile.rows, tile.columns, tile.ranks, spec.dithers
    )
    grid = ceil_div(n, tile.rows) * ceil_div(k, tile.columns), 1, 1

    def launch(weight: QuantizedWeight, adapter: Adapter | None = None) -> Tensor:
        out = torch.empty(n, k, dtype=spec.dtypes.dequantized, device=spec.profile.device)
        A, B, scaling = (adapter.A, adapter.B, adapter.scaling) if adapter else (None, None, 0.0)
        kernel(grid, weight.data, weight.scales, weight.tables, A, B, out, scaling)
        return out

    return launch


def norms(spec: WeightSpec, tile: Tile) -> Launcher:
    sizes, n = (tile.rows, tile.columns, tile.ranks), spec.format.out_features
    kernel = _weight_kernel(norms_kernel, spec, tile, *sizes, DTYPES[spec.dtypes.dequantized])

    def launch(weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        out, grid = floats(spec.profile.device, n), (ceil_div(n, tile.rows), 1, 1)
        kernel(
            grid, weight.data, weight.scales, weight.tables, adapter.A, adapter.B, out,
            adapter.scaling,
        )  # fmt: skip
        return out

    return launch


def matmul(spec: WeightSpec, tiles: MatmulTiles) -> Launcher:
    device, x_width, out_width = spec.profile.device, spec.x_width, spec.out_width
    tile, splits, projection = tiles.tile, tiles.tile.splits, tiles.projection
    sizes = tile.columns, tile.rows, tiles.step, tile.ranks
    kernel = _weight_kernel(matmul_kernel, spec, tile, spec.transposed, *sizes)
    add_up = summer(device, splits)
    project = project_in_splits(spec.projection(), projection) if projection else None
    xa_splits = projection.splits if projection else 1
    needs_headroom = spec.dtypes.adapter == torch.float16 and not spec.transposed

    def run(launch: Launch) -> None:
        x, [(out, weight, bias, adapter, xa, *_)], groups, _ = launch
        rows, fan_out = rows_and_fan_out(x, x_width, groups)
        up, headroom = None, 1.0
        if adapter is not None:
            xa = project(x, adapter, groups) if project else xa
            up = adapter.A if spec.transposed else adapter.B
            headroom = adapter.headroom if needs_headroom else 1.0
        strides = (None, None, None) if groups is None or up is None else up.stride()
        shares = floats(device, splits, rows, out_width) if splits > 1 else out
        kernel(
            (row_tiles(rows, tile.rows, groups), ceil_div(out_width, tile.columns), splits),
            weight.data, weight.scales, weight.tables, x, bias, xa, up, shares,
            *group_arguments(groups), fan_out, *strides, rows, headroom, xa_splits, splits,
        )  # fmt: skip
        if splits > 1:
            add_up(shares, out)

    return run


# The matmul in rotated int8


def _allocate(spec: WeightSpec, rows: int) -> Rounded:
    device = spec.profile.device
    return torch.empty(rows, pitch_of(spec), dtype=torch.int8, device=device), floats(device, rows)


def rotate_rows(spec: WeightSpec, tiles: RotatedTiles) -> Callable[[Tensor], Rounded]:
    tile = tiles.activations
    kernel = Compiled(
        rotate_rows_kernel, spec.profile.device, spec.x_width, pitch_of(spec),
        DTYPES[spec.dtypes.matmul], tile.rows, tiles.whole_rows, warps=tile.warps,
    )  # fmt: skip

    def launch(x: Tensor) -> Rounded:
        rows = x.numel() // spec.x_width
        rounded = _allocate(spec, rows)
        kernel((rows, 1, 1), x, *rounded)
        return rounded

    return launch


def rotate_weight(spec: WeightSpec, tiles: RotatedTiles) -> Callable[[QuantizedWeight], Rounded]:
    """The scales are found anew in each call: bytes can change in place without a sign."""
    device, tile, pitch = spec.profile.device, tiles.weight, pitch_of(spec)
    constants = (
        *(tile.splits, pitch, *format_constants(spec.format), DTYPES[spec.dtypes.dequantized]),
        *(spec.transposed, tiles.ragged, tile.rows, MOST_SPLITS),
    )
    # Without a limit of its own, ptxas spills a little so as to fit one more block.
    options = {"warps": tile.warps, "stages": tile.stages, "maxnreg": 168}
    measure, round_off = (
        Compiled(rotate_weight_kernel, device, *constants, **options) for _ in range(2)
    )
    grid = ceil_div(spec.out_width, tile.rows), tile.splits, 1

    def launch(weight: QuantizedWeight) -> Rounded:
        maxima = floats(device, tile.splits, spec.out_width)
        rounded = _allocate(spec, spec.out_width)
        measure(grid, weight.data, weight.scales, weight.tables, maxima, None, None)
        round_off(grid, weight.data, weight.scales, weight.tables, maxima, *rounded)
        return rounded

    return launch


def matmul_int8(spec: WeightSpec, tiles: RotatedTiles) -> Launcher:
    of_rows, of_weight, tile = rotate_rows(spec, tiles), rotate_weight(spec, tiles), tiles.matmul
    kernel = Compiled(
        matmul_int8_kernel, spec.profile.device, spec.out_width, pitch_of(spec), spec.rank,
        DTYPES[spec.dtypes.adapter], spec.transposed, tile.rows, tile.columns, tiles.step,
        tile.ranks, warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    across = ceil_div(spec.out_width, tile.columns)
    needs_headroom = spec.dtypes.adapter == torch.float16 and not spec.transposed

    def run(launch: Launch) -> None:
        x, [(out, weight, bias, adapter, xa, *_)], _, _ = launch
        rows = x.numel() // spec.x_width
        up = adapter and (adapter.A if spec.transposed else adapter.B)
        headroom = adapter.headroom if adapter and needs_headroom else 1.0
        kernel(
            (ceil_div(rows, tile.rows) * across, 1, 1),
            *of_rows(x), *of_weight(weight), bias, xa, up, out, rows, headroom,
        )  # fmt: skip

    return run


# The rows of experts


def move(spec: MoveSpec, tile: Tile) -> Launcher:
    scatters = spec.kernel == "scatter"
    constants = spec.width, scatters, tile.rows, tile.columns
    kernel = Compiled(move_kernel, spec.profile.device, *constants, warps=tile.warps)

    def launch(out: Tensor, t: Tensor, groups: Groups, first: int, stop: int) -> None:
        rows = len(groups.experts)
        grid = ceil_div(rows, tile.rows), ceil_div(spec.width, tile.columns), 1
        fan_out = 1 if scatters else rows // len(t)
        kernel(grid, out, t, groups.order, groups.offsets, first, stop, fan_out, rows)

    return launch


def combine(spec: CombineSpec, tile: Tile) -> Launcher:
    kernel = Compiled(
        combine_kernel, spec.profile.device, spec.width, tile.columns, warps=tile.warps
    )

    def launch(y: Tensor, weights: Tensor) -> Tensor:
        tokens, choices = weights.shape
        out = y.new_empty(tokens, spec.width)
        kernel((tokens, ceil_div(spec.width, tile.columns), 1), y, weights, out, choices)
        return out

    return launch


LAUNCHERS: dict[str, Callable[[Any, Any], Launcher]] = {
    "dequantize": dequantize_or_fold,
    "fold": dequantize_or_fold,
    "matmul": matmul,
    "matmul_int8": matmul_int8,
    "norms": norms,
    "project": project,
    "outer": outer,
    "expand": expand,
    "gather": move,
    "scatter": move,
    "combine": combine,
}
