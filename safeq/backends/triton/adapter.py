"""The launchers of the adapter's kernels. They work on tuples, with an entry for each segment."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.launch import Groups
from safeq.backends.specs import Launcher, ceil_div
from safeq.backends.specs.adapter import AdapterSpec
from safeq.backends.triton.compiled import (
    Compiled,
    Tensors,
    dtype_constants,
    floats,
    group_arguments,
    row_tiles,
    rows_and_fan_out,
    summer,
    unspecialized,
)
from safeq.backends.triton.tuning import OuterTiles, Tile
from safeq.triton_kernels.adapter import expand_kernel, outer_kernel, project_kernel

Adapters = tuple[Adapter, ...]
Projector = Callable[[Tensors, Adapters, Groups | None], Tensors]


def _kernel(kernel: Any, spec: AdapterSpec, tile: Tile, widths: Any, *more: Any) -> Compiled:
    constants = widths, spec.rank, spec.is_a, *dtype_constants(spec.dtypes)
    sizes = tile.rows, tile.columns, tile.ranks
    return Compiled(
        kernel, spec.profile.device, *constants, *sizes, *more, warps=tile.warps, stages=tile.stages
    )


def _factors(spec: AdapterSpec, adapters: Adapters) -> Tensors:
    return tuple([adapter.A if spec.is_a else adapter.B for adapter in adapters])


def _masks_and_scalings(spec: AdapterSpec, adapters: Adapters) -> tuple[Any, ...]:
    """The seeds, the thresholds and the scalings."""
    scalings = tuple([float(adapter.scaling) for adapter in adapters])
    if not spec.mask:
        return None, None, scalings
    masks = [adapter.mask for adapter in adapters if adapter.mask]
    seeds = tuple([mask.drawn for mask in masks])
    return seeds, unspecialized([mask.threshold for mask in masks]), scalings


def _narrowed(spec: AdapterSpec, thins: Tensors) -> Tensors:
    """Cast beforehand where every program converting them would take longer."""
    if spec.rank <= 32 or spec.groups:
        return thins
    return tuple([thin.detach().to(spec.dtypes.adapter) for thin in thins])


def _thin(spec: AdapterSpec, xas: Tensors, adapters: Adapters) -> tuple[Tensors, tuple[float, ...]]:
    """Each xa, and its headroom. What meets A is a gradient, which needs none."""
    if spec.dtypes.adapter == torch.float16 and not spec.is_a:
        return xas, tuple([adapter.headroom for adapter in adapters])
    return _narrowed(spec, xas), (1.0,) * len(xas)


def project_in_splits(spec: AdapterSpec, tile: Tile) -> Projector:
    """Leaves the splits' shares one below the other."""
    device, widths = spec.profile.device, tuple(each.width for each in spec.each())
    kernel, rank_tiles = (
        _kernel(project_kernel, spec, tile, widths),
        ceil_div(spec.rank, tile.ranks),
    )

    def launch(ts: Tensors, adapters: Adapters, groups: Groups | None) -> Tensors:
        rows, fan_out = rows_and_fan_out(ts[0], widths[0], groups)
        xas = tuple([floats(device, tile.splits * rows, spec.rank) for _ in ts])
        kernel(
            (row_tiles(rows, tile.rows, groups) * len(ts), rank_tiles, tile.splits),
            ts, _narrowed(spec, _factors(spec, adapters)), *_masks_and_scalings(spec, adapters),
            xas, *group_arguments(groups), fan_out, rows, tile.splits,
        )  # fmt: skip
        return xas

    return launch


def _project_each(spec: AdapterSpec, tile: Tile) -> Projector:
    device = spec.profile.device
    in_splits, add_up = project_in_splits(spec, tile), summer(device)

    def launch(ts: Tensors, adapters: Adapters, groups: Groups | None) -> Tensors:
        shares = in_splits(ts, adapters, groups)
        rows = shares[0].shape[0] // tile.splits
        return add_up(shares, tuple([floats(device, rows, spec.rank) for _ in ts]))

    return launch if tile.splits > 1 else in_splits


def project(spec: AdapterSpec, tile: Tile) -> Launcher:
    launch = _project_each(spec, tile)
    if spec.segments:
        return launch
    return lambda t, adapter, groups: launch((t,), (adapter,), groups)[0]


def outer(spec: AdapterSpec, tiles: OuterTiles) -> Launcher:
    tile, device, splits = tiles.tile, spec.profile.device, tiles.tile.splits
    widths = tuple(each.width for each in spec.each())
    kernel, rank_tiles = _kernel(outer_kernel, spec, tile, widths), ceil_div(spec.rank, tile.ranks)
    strips = [ceil_div(width, tile.columns) for width in widths]
    add_splits, add_strips = summer(device), summer(device)
    project_apart = _project_each(spec, tiles.projection) if tiles.projection else None

    def launch(
        ts: Tensors, xas: Tensors, adapters: Adapters, groups: Groups | None
    ) -> tuple[Tensors, tuple[Tensor | None, ...]]:
        rows, fan_out = rows_and_fan_out(ts[0], widths[0], groups)
        factors, projections = _factors(spec, adapters), None
        shares = gradients = tuple([torch.empty_like(factor) for factor in factors])
        if splits > 1:
            shares = tuple([floats(device, splits, width, spec.rank) for width in widths])
        if spec.projects and not project_apart:
            projections = tuple([floats(device, count, rows, spec.rank) for count in strips])
        kernel(
            (sum(strips), rank_tiles, splits if groups is None else groups.size),
            ts, *_thin(spec, xas, adapters), factors, *_masks_and_scalings(spec, adapters),
            shares, projections, *group_arguments(groups), fan_out, rows, splits,
        )  # fmt: skip
        if splits > 1:
            add_splits(shares, gradients)
        if projections:
            sums = tuple([floats(device, rows, spec.rank) for _ in ts])
            return gradients, add_strips(projections, sums)
        if project_apart:
            return gradients, project_apart(ts, adapters, groups)
        return gradients, (None,) * len(ts)

    def launch_one(
        t: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
    ) -> tuple[Tensor, Tensor | None]:
        [gradient], [projected] = launch((t,), (xa,), (adapter,), groups)
        return gradient, projected

    return launch if spec.segments else launch_one


def expand(spec: AdapterSpec, tile: Tile) -> Launcher:
    kernel = _kernel(expand_kernel, spec, tile, spec.width, spec.accumulates)
    across = ceil_div(spec.width, tile.columns)

    def launch(out: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None) -> None:
        rows, mask = out.numel() // spec.width, adapter.mask
        seed, threshold = (mask.drawn, mask.threshold) if spec.mask and mask else (None, 0)
        [thin], [headroom] = _thin(spec, (xa,), (adapter,))
        [factor] = _narrowed(spec, _factors(spec, (adapter,)))
        kernel(
            (row_tiles(rows, tile.rows, groups) * across, 1, 1),
            out, thin, factor, seed, *group_arguments(groups), rows, threshold, headroom,
        )  # fmt: skip

    return launch
