"""The grid, scratch memory and arguments of each Triton kernel that reads a weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.interface import Dequantize, Fold, Launcher, Multiply, Norms
from safeq.backends.sizes import ceil_div
from safeq.backends.specs import WeightSpec
from safeq.backends.triton.adapter_launchers import project_in_splits
from safeq.backends.triton.arguments import (
    DTYPES,
    floats,
    format_constants,
    group_arguments,
    math_constants,
    row_tiles,
    rows_and_fan_out,
    summer,
)
from safeq.backends.triton.compiled import Compiled
from safeq.backends.triton.tiles import Tile
from safeq.backends.triton.tuning import MultiplyTiles
from safeq.groups import Groups
from safeq.triton_kernels.dequantize import dequantize_kernel
from safeq.triton_kernels.multiply import multiply_kernel
from safeq.triton_kernels.norms import norms_kernel
from safeq.weights import QuantizedWeight


def _compile(kernel: Any, spec: WeightSpec, tile: Tile, *more: Any) -> Compiled:
    constants = *format_constants(spec.format), spec.rank, *math_constants(spec.math)
    return Compiled(
        kernel, spec.profile.device, *constants, *more, warps=tile.warps, stages=tile.stages
    )


def dequantize_or_fold(spec: WeightSpec, tile: Tile) -> Dequantize | Fold:
    n, k = spec.format.out_features, spec.format.in_features
    kernel = _compile(
        dequantize_kernel, spec, tile, tile.rows, tile.columns, tile.ranks, spec.dithers
    )
    grid = ceil_div(n, tile.rows) * ceil_div(k, tile.columns), 1, 1

    def launch(weight: QuantizedWeight, adapter: Adapter | None = None) -> Tensor:
        out = torch.empty(n, k, dtype=spec.math.decoded, device=spec.profile.device)
        A, B, scaling = (adapter.A, adapter.B, adapter.scaling) if adapter else (None, None, 0.0)
        kernel(grid, weight.data, weight.scales, weight.tables, A, B, out, scaling)
        return out

    return launch


def norms(spec: WeightSpec, tile: Tile) -> Norms:
    sizes, n = (tile.rows, tile.columns, tile.ranks), spec.format.out_features
    kernel = _compile(norms_kernel, spec, tile, *sizes, DTYPES[spec.math.decoded])

    def launch(weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        out, grid = floats(spec.profile.device, n), (ceil_div(n, tile.rows), 1, 1)
        kernel(
            grid, weight.data, weight.scales, weight.tables, adapter.A, adapter.B, out,
            adapter.scaling,
        )  # fmt: skip
        return out

    return launch


def multiply(spec: WeightSpec, tiles: MultiplyTiles) -> Multiply:
    device, x_width, out_width = spec.profile.device, spec.x_width, spec.out_width
    tile, splits, projection = tiles.tile, tiles.tile.splits, tiles.projection
    sizes = tile.columns, tile.rows, tiles.step, tile.ranks
    kernel = _compile(multiply_kernel, spec, tile, spec.transposed, *sizes)
    add_up = summer(device, splits)
    project = project_in_splits(spec.projection(), projection) if projection else None
    xa_splits = projection.splits if projection else 1
    needs_headroom = spec.math.adapter == torch.float16 and not spec.transposed

    def launch(
        out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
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

    return launch


LAUNCHERS: dict[str, Callable[[Any, Any], Launcher]] = {
    "dequantize": dequantize_or_fold,
    "fold": dequantize_or_fold,
    "multiply": multiply,
    "norms": norms,
}
