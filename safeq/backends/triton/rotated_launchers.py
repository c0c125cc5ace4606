"""The grids, scratch memory and arguments of the Triton kernels for the rotated int8 product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.interface import Launcher, Multiply
from safeq.backends.sizes import ceil_div
from safeq.backends.specs import WeightSpec
from safeq.backends.triton.arguments import DTYPES, floats, format_constants
from safeq.backends.triton.compiled import Compiled
from safeq.backends.triton.rotated_tuning import MOST_SPLITS, RotatedTiles, pitch_of
from safeq.groups import Groups
from safeq.triton_kernels.rotated import (
    int8_product_kernel,
    rotate_rows_kernel,
    rotate_weight_kernel,
)
from safeq.weights import QuantizedWeight

Rounded = tuple[Tensor, Tensor]  # the integers, and each row's scale


def _allocate(spec: WeightSpec, rows: int) -> Rounded:
    device = spec.profile.device
    return torch.empty(rows, pitch_of(spec), dtype=torch.int8, device=device), floats(device, rows)


def rotate_rows(spec: WeightSpec, tiles: RotatedTiles) -> Callable[[Tensor], Rounded]:
    tile = tiles.activations
    kernel = Compiled(
        rotate_rows_kernel, spec.profile.device, spec.x_width, pitch_of(spec),
        DTYPES[spec.math.product], tile.rows, tiles.whole_rows, warps=tile.warps,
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
        *(tile.splits, pitch, *format_constants(spec.format), DTYPES[spec.math.decoded]),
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


def multiply_int8(spec: WeightSpec, tiles: RotatedTiles) -> Multiply:
    of_rows, of_weight, tile = rotate_rows(spec, tiles), rotate_weight(spec, tiles), tiles.product
    kernel = Compiled(
        int8_product_kernel, spec.profile.device, spec.out_width, pitch_of(spec), spec.rank,
        DTYPES[spec.math.adapter], spec.transposed, tile.rows, tile.columns, tiles.step, tile.ranks,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    across = ceil_div(spec.out_width, tile.columns)
    needs_headroom = spec.math.adapter == torch.float16 and not spec.transposed

    def launch(
        out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        rows = x.numel() // spec.x_width
        up = adapter and (adapter.A if spec.transposed else adapter.B)
        headroom = adapter.headroom if adapter and needs_headroom else 1.0
        kernel(
            (ceil_div(rows, tile.rows) * across, 1, 1),
            *of_rows(x), *of_weight(weight), bias, xa, up, out, rows, headroom,
        )  # fmt: skip

    return launch


LAUNCHERS: dict[str, Callable[[Any, Any], Launcher]] = {"multiply_int8": multiply_int8}
