"""Tile sizes for the Triton kernels, from the problem's shape and the device's properties.

They were measured on an H100, but for row groups, which borrow the tiles of as many rows as an
expert has. Kernels take the number of rows and `splits` at run time.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from safeq.backends.sizes import ceil_div
from safeq.backends.specs import AdapterSpec, RowsSpec, Spec, WeightSpec
from safeq.backends.triton import rotated_tuning
from safeq.backends.triton.tiles import Tile, power_of_two, splits_to_fill


class OuterTiles(NamedTuple):
    tile: Tile
    projection: Tile | None  # if t is read a second time for it


class MultiplyTiles(NamedTuple):
    tile: Tile
    step: int
    projection: Tile | None


def _row_tiles(spec: WeightSpec | AdapterSpec, tile: int) -> int:
    """Those that have work, if routing is even."""
    each = spec.groups.rows_each(spec.rows) if spec.groups else spec.rows
    return ceil_div(spec.rows, each) * ceil_div(each, tile)


def _rank_tile(spec: AdapterSpec) -> int:
    return power_of_two(spec.rank, 32 if spec.math.adapter == torch.float32 else 128)


def _is_wide(spec: AdapterSpec) -> bool:
    """Float32 tiles take twice the shared memory."""
    return torch.float32 in (spec.dtype, spec.math.adapter)


def _project(spec: AdapterSpec) -> Tile:
    ranks = _rank_tile(spec)
    columns = 64 if _is_wide(spec) or ranks > 32 else 128
    rows = 16 if spec.groups and spec.groups.rows_each(spec.rows) <= 16 else 64
    programs = _row_tiles(spec, rows) * ceil_div(spec.rank, ranks)
    return Tile(
        rows, columns, ranks, 4, 3, splits_to_fill(spec, programs, min(spec.width // 128, 16), 2)
    )


def _outer(spec: AdapterSpec) -> OuterTiles:
    ranks = _rank_tile(spec)
    # Reading t once costs a quarter of it in partial sums, which pays if it overflows the L2.
    beyond_l2 = spec.rows * spec.width * spec.dtype.itemsize > spec.profile.l2_bytes
    at_once = spec.projects and spec.rank <= 16 and beyond_l2 and not _is_wide(spec)
    at_once = at_once and not spec.groups
    rows, columns = (
        (32, 256) if at_once else (64, 128) if ranks > 32 and not _is_wide(spec) else (64, 64)
    )
    programs = ceil_div(spec.width, columns) * ceil_div(spec.rank, ranks)
    splits = splits_to_fill(
        spec, programs, spec.rows // (256 if ranks > 32 else 512), 1 if ranks > 32 else 2
    )
    # Each expert's gradient is a sum of its own, and they fill the device.
    tile = Tile(rows, columns, ranks, 8 if ranks > 64 else 4, 3, 1 if spec.groups else splits)
    return OuterTiles(tile, _project(spec) if spec.projects and not at_once else None)


def _multiply(spec: WeightSpec) -> MultiplyTiles | str:
    exact = spec.math.input == torch.float32
    rows = spec.groups.rows_each(spec.rows) if spec.groups else spec.rows
    if rows > (8 if exact else 64):
        return "dequantizing for cuBLAS is faster"
    ranks = power_of_two(spec.rank, 32)
    if spec.transposed and exact:
        tokens, features, step, stages, per_processor = 16, 64, 32, 2, 8
    elif not spec.transposed and (
        exact or (rows == 1 and not (spec.groups and spec.groups.sorted))
    ):
        many = spec.out_width * (spec.rows if spec.groups else 1) >= 64 * spec.profile.processors
        tokens, features, step, stages, per_processor = (
            (1, 16, 256, 3, 4) if many else (1, 8, 512, 1, 4)
        )
    else:
        tokens, features, step, stages, per_processor = (
            (16, 64, 128, 3, 8) if rows <= 16 else (64, 64, 64, 4, 4)
        )
    programs = _row_tiles(spec, tokens) * ceil_div(spec.out_width, features)
    tile = Tile(
        tokens,
        features,
        ranks,
        4,
        stages,
        splits_to_fill(spec, programs, min(spec.x_width // step, 8), per_processor),
    )
    projection = _project(spec.projection()) if spec.projects else None
    return MultiplyTiles(tile, step, projection)


def _fold(spec: WeightSpec) -> Tile | str:
    n, k = spec.format.out_features, spec.format.in_features
    if 32 * spec.rows * (n + k) < max(spec.rank, 16) * n * k:
        return "applying the adapter to the rows is faster"
    return Tile(32, 128, 16) if spec.rank <= 16 else Tile(64, 64, 32)


def code_of(variant: Hashable) -> Hashable:
    if isinstance(variant, Tile):
        return variant._replace(splits=min(variant.splits, 2))
    return tuple(map(code_of, variant)) if isinstance(variant, tuple) else variant


def choose(spec: Spec) -> Tile | OuterTiles | MultiplyTiles | rotated_tuning.RotatedTiles | str:
    dtypes = (spec.dtype, spec.other_dtype) if isinstance(spec, RowsSpec) else spec.math
    if spec.profile.is_cpu and torch.bfloat16 in dtypes:
        return "Triton's interpreter has no bfloat16 arithmetic"
    if isinstance(spec, RowsSpec):
        return Tile(1, 1024, 0) if spec.kernel == "combine" else Tile(16, 256, 0)
    if isinstance(spec, WeightSpec):
        if spec.kernel == "dequantize":
            return Tile(16, 256, 16)
        if spec.kernel == "norms":  # each program reads all of A, and a whole row of tiles
            tall = spec.format.out_features >= 32 * spec.profile.processors
            return Tile(32 if tall else 16, 64 if torch.float32 == spec.math.adapter else 128, 16)
        if spec.kernel == "multiply_int8":
            return rotated_tuning.choose(spec)
        return _fold(spec) if spec.kernel == "fold" else _multiply(spec)
    if spec.mask == "stored":
        return "it takes only hashed masks"
    if spec.math.input == torch.float32 and not (spec.mask or spec.groups):
        return "cuBLAS is faster in exact float32"
    if spec.kernel == "expand":
        if spec.math.adapter == torch.float32:  # larger float32 tiles spill registers
            return Tile(32, 64, 16)
        if spec.rank <= 16:
            return Tile(64, 128, 16)
        return Tile(128, 128, 32, 4, 3) if spec.dtype.itemsize == 2 else Tile(64, 128, 32, 4, 3)
    return _project(spec) if spec.kernel == "project" else _outer(spec)
