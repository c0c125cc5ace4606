"""The grid, scratch memory and arguments of each of the adapter's Triton kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.interface import Expand, Launcher, Outer, Project
from safeq.backends.sizes import ceil_div
from safeq.backends.specs import AdapterSpec
from safeq.backends.triton.arguments import (
    floats,
    group_arguments,
    math_constants,
    row_tiles,
    rows_and_fan_out,
    summer,
)
from safeq.backends.triton.compiled import Compiled
from safeq.backends.triton.tiles import Tile
from safeq.backends.triton.tuning import OuterTiles
from safeq.groups import Groups
from safeq.triton_kernels.adapter import expand_kernel, outer_kernel, project_kernel


def _compile(kernel: Any, spec: AdapterSpec, tile: Tile, *more: Any) -> Compiled:
    constants = spec.width, spec.rank, spec.is_a, *math_constants(spec.math)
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
    return factor.detach().to(spec.math.adapter) if spec.rank > 32 and not spec.groups else factor


def _thin(spec: AdapterSpec, xa: Tensor, adapter: Adapter) -> tuple[Tensor, float]:
    """xa, and its headroom. What meets A is a gradient, which needs none."""
    if spec.math.adapter == torch.float16 and not spec.is_a:
        return xa, adapter.headroom
    return _narrowed(spec, xa), 1.0


def project_in_splits(spec: AdapterSpec, tile: Tile) -> Project:
    """Leaves the splits' shares one below the other."""
    kernel, rank_tiles = _compile(project_kernel, spec, tile), ceil_div(spec.rank, tile.ranks)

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


def project(spec: AdapterSpec, tile: Tile) -> Project:
    device = spec.profile.device
    in_splits, add_up = project_in_splits(spec, tile), summer(device, tile.splits)

    def launch(t: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
        shares = in_splits(t, adapter, groups)
        return add_up(shares, floats(device, len(shares) // tile.splits, spec.rank))

    return launch if tile.splits > 1 else in_splits


def outer(spec: AdapterSpec, tiles: OuterTiles) -> Outer:
    tile, device, splits = tiles.tile, spec.profile.device, tiles.tile.splits
    kernel = _compile(outer_kernel, spec, tile)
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


def expand(spec: AdapterSpec, tile: Tile) -> Expand:
    kernel = _compile(expand_kernel, spec, tile, spec.accumulates)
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


LAUNCHERS: dict[str, Callable[[Any, Any], Launcher]] = {
    "project": project,
    "outer": outer,
    "expand": expand,
}
