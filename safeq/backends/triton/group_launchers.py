"""The grid and arguments of the Triton kernels that move and add up the rows of groups."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from safeq.backends.interface import Combine, Launcher, Move
from safeq.backends.sizes import ceil_div
from safeq.backends.specs import RowsSpec
from safeq.backends.triton.compiled import Compiled
from safeq.backends.triton.tiles import Tile
from safeq.groups import Groups
from safeq.triton_kernels.groups import combine_kernel, move_kernel


def move(spec: RowsSpec, tile: Tile) -> Move:
    scatters = spec.kernel == "scatter"
    constants = spec.width, scatters, tile.rows, tile.columns
    kernel = Compiled(move_kernel, spec.profile.device, *constants, warps=tile.warps)

    def launch(out: Tensor, t: Tensor, groups: Groups, first: int, stop: int) -> None:
        rows = len(groups.experts)
        grid = ceil_div(rows, tile.rows), ceil_div(spec.width, tile.columns), 1
        fan_out = 1 if scatters else rows // len(t)
        kernel(grid, out, t, groups.order, groups.offsets, first, stop, fan_out, rows)

    return launch


def combine(spec: RowsSpec, tile: Tile) -> Combine:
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
    "gather": move,
    "scatter": move,
    "combine": combine,
}
