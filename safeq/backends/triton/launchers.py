"""The grid, scratch memory and arguments of each Triton kernel."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.launch import Groups, Launch, Segment
from safeq.backends.specs import Launcher, ceil_div
from safeq.backends.specs.dora import ScaleSpec
from safeq.backends.specs.moe import CombineSpec, MoveSpec, TransposeSpec, strides_of
from safeq.backends.specs.weight import WeightSpec
from safeq.backends.triton import attention, liger, norm
from safeq.backends.triton.adapter import expand, outer, project, project_in_splits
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
    RotatedTiles,
    Tile,
    pitch_of,
    splits_to_fill,
)
from safeq.triton_kernels.dequantize import dequantize_kernel, norms_kernel
from safeq.triton_kernels.groups import combine_kernel, move_kernel, transpose_kernel
from safeq.triton_kernels.matmul import matmul_kernel
from safeq.triton_kernels.rotated import (
    matmul_int8_kernel,
    rotate_rows_kernel,
    rotate_weight_kernel,
)
from safeq.triton_kernels.scale import scale_back_kernel, scale_kernel
from safeq.weights import QuantizedWeight

Rounded = tuple[Tensor, Tensor]  # the integers, and each row's scale


# The kernels that read a weight


def _weight_kernel(
    kernel: Any, spec: WeightSpec, tile: Tile, *more: Any, widths: tuple[int, ...] = ()
) -> Compiled:
    """The segments' `widths` take the place of N."""
    n, *form = format_constants(spec.format)
    constants = widths or n, *form, spec.rank, *dtype_constants(spec.dtypes)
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


def _ups(spec: WeightSpec, adapters: Sequence[Adapter | None]) -> tuple[tuple[Any, ...], ...]:
    """The factor that meets each xa, and the headroom, which a gradient does not need."""
    guarded = spec.dtypes.adapter == torch.float16 and not spec.transposed
    return (
        tuple([adapter and (adapter.A if spec.transposed else adapter.B) for adapter in adapters]),
        tuple([adapter.headroom if adapter and guarded else 1.0 for adapter in adapters]),
    )


def _without_gaps(values: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Those that are None repeat another, as triton_kernels/segments.py wants."""
    for given in values:
        if given is not None:
            return tuple([given if value is None else value for value in values])
    return None


def _bits(values: Iterable[object]) -> int:
    return sum(1 << place for place, value in enumerate(values) if value)


def matmul(spec: WeightSpec, tiles: MatmulTiles) -> Launcher:
    device, each = spec.profile.device, spec.each()
    tile, splits, projection = tiles.tile, tiles.tile.splits, tiles.projection
    kernel = _weight_kernel(
        matmul_kernel, spec, tile, spec.transposed, tile.columns, tile.rows, tiles.step, tile.ranks,
        spec.activation, _bits(one.rank for one in each), _bits(one.bias_dtype for one in each),
        widths=tuple(one.format.out_features for one in each),
    )  # fmt: skip
    out_widths = [
        one.out_width for one in each[: 1 if spec.transposed or spec.activation else None]
    ]
    strips = sum(ceil_div(width, tile.columns) for width in out_widths)
    project = project_in_splits(spec.projection(), projection) if projection else None
    xa_splits, add_up = projection.splits if projection else 1, summer(device)
    x_width, has_tables = each[0].x_width, spec.format.bits == 4

    def run(launch: Launch) -> None:
        x, segments, groups, _ = launch
        outs, weights, biases, adapters, xas, dys = zip(*segments, strict=True)
        rows, fan_out = rows_and_fan_out(x, x_width, groups)
        if project:
            given = tuple(filter(None, adapters))
            found = iter(project((x,) * len(given), given, groups))
            xas = tuple([adapter and next(found) for adapter in adapters])
        ups, headrooms = _ups(spec, adapters)
        strides = ups[0].stride() if groups and spec.rank else (None, None, None)
        shares = outs = outs[: len(out_widths)]
        if splits > 1:
            shares = tuple([floats(device, splits, rows, width) for width in out_widths])
        kernel(
            (row_tiles(rows, tile.rows, groups), strips, splits),
            tuple([weight.data for weight in weights]),
            tuple([weight.scales for weight in weights]),
            tuple([weight.tables for weight in weights]) if has_tables else None,
            dys if spec.transposed and spec.segments else (x,),
            _without_gaps(biases), _without_gaps(xas), _without_gaps(ups), headrooms, shares,
            *group_arguments(groups), fan_out, *strides, rows, xa_splits, splits,
        )  # fmt: skip
        if splits > 1:
            add_up(shares, outs)

    return run


# DoRA


def norms(spec: WeightSpec, tile: Tile) -> Launcher:
    device, n, splits = spec.profile.device, spec.format.out_features, tile.splits
    constants = tile.rows, tile.columns, tile.ranks, DTYPES[spec.dtypes.dequantized], splits
    kernel, add_up = _weight_kernel(norms_kernel, spec, tile, *constants), summer(device, root=True)

    def launch(weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        shares = floats(device, splits * n)
        kernel(
            (ceil_div(n, tile.rows), splits, 1), weight.data, weight.scales, weight.tables,
            adapter.A, adapter.B, shares, adapter.scaling,
        )  # fmt: skip
        return add_up((shares,), (floats(device, n),))[0] if splits > 1 else shares

    return launch


def _scale_kernel(kernel: Any, spec: ScaleSpec, tile: Tile) -> Compiled:
    constants = spec.width, tile.rows, tile.columns
    return Compiled(kernel, spec.profile.device, *constants, warps=tile.warps)


def scale(spec: ScaleSpec, tile: Tile) -> Launcher:
    kernel, across = _scale_kernel(scale_kernel, spec, tile), ceil_div(spec.width, tile.columns)

    def launch(out: Tensor, z: Tensor, dora_scale: Tensor, bias: Tensor | None) -> None:
        rows = z.numel() // spec.width
        kernel((ceil_div(rows, tile.rows) * across, 1, 1), out, z, dora_scale, bias, rows)

    return launch


def scale_back(spec: ScaleSpec, tile: Tile) -> Launcher:
    device, across = spec.profile.device, ceil_div(spec.width, tile.columns)
    kernel, add_up = _scale_kernel(scale_back_kernel, spec, tile), summer(device)

    def launch(dy: Tensor, z: Tensor, dora_scale: Tensor) -> tuple[Tensor, Tensor]:
        rows = z.numel() // spec.width
        splits = splits_to_fill(spec, across, ceil_div(rows, tile.rows), 8)
        dz, shares = torch.empty_like(z), floats(device, splits * spec.width)
        kernel((across, splits, 1), dy, z, dora_scale, dz, shares, rows, splits)
        return dz, add_up((shares,), (floats(device, spec.width),))[0] if splits > 1 else shares

    return launch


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


def _of_rounded_rows(spec: WeightSpec, tiles: RotatedTiles) -> Callable[[Rounded, Segment], None]:
    of_weight, tile = rotate_weight(spec, tiles), tiles.matmul
    kernel = Compiled(
        matmul_int8_kernel, spec.profile.device, spec.out_width, pitch_of(spec), spec.rank,
        DTYPES[spec.dtypes.adapter], spec.transposed, tile.rows, tile.columns, tiles.step,
        tile.ranks, warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    across = ceil_div(spec.out_width, tile.columns)

    def launch(x: Rounded, segment: Segment) -> None:
        out, weight, bias, adapter, xa, _ = segment
        rows, ([up], [headroom]) = x[0].shape[0], _ups(spec, [adapter])
        kernel(
            (ceil_div(rows, tile.rows) * across, 1, 1),
            *x, *of_weight(weight), bias, xa, up, out, rows, headroom,
        )  # fmt: skip

    return launch


def matmul_int8(spec: WeightSpec, tiles: tuple[RotatedTiles, ...]) -> Launcher:
    """The input is rotated once. Each weight has its own launches, so one is in int8 at a time."""
    of_rows = rotate_rows(spec, tiles[0])
    matmuls = [_of_rounded_rows(*pair) for pair in zip(spec.each(), tiles, strict=True)]

    def run(launch: Launch) -> None:
        x = of_rows(launch.x)
        for one, segment in zip(matmuls, launch.segments, strict=True):
            one(x, segment)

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


def transpose(spec: TransposeSpec, box: tuple[int, ...]) -> Launcher:
    strides = (strides_of(spec.shape, order) for order in (spec.out_order, spec.order))
    kernel = Compiled(transpose_kernel, spec.profile.device, spec.shape, *strides, *box, warps=4)
    grid = prod(map(ceil_div, spec.shape, box)), 1, 1
    return lambda out, t: kernel(grid, out, t)


LAUNCHERS: dict[str, Callable[[Any, Any], Launcher]] = {
    "dequantize": dequantize_or_fold,
    "fold": dequantize_or_fold,
    "matmul": matmul,
    "matmul_int8": matmul_int8,
    "norms": norms,
    "scale": scale,
    "scale_back": scale_back,
    "project": project,
    "outer": outer,
    "expand": expand,
    "gather": move,
    "scatter": move,
    "combine": combine,
    "transpose": transpose,
    "rms_norm_back": norm.rms_norm_back,
    **attention.LAUNCHERS,
    **liger.LAUNCHERS,
}
