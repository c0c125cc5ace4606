"""Tile sizes for the Triton kernels, from the problem's shape and the device's properties.

They were measured on an H100, but for row groups, which borrow the tiles of as many rows as an
expert has. Kernels take the number of rows and `splits` at run time.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from safeq.backends.specs import Spec, ceil_div
from safeq.backends.specs.adapter import AdapterSpec
from safeq.backends.specs.weight import WeightSpec
from safeq.weights.rotation import BLOCK

MOST_SPLITS = 32
_WHOLE_ROW = 2**14  # values that one program's registers hold
# None was tuned on a GPU. Integer sums are exact in any order, so the first call autotunes them.
# Tokens, features, the step along the sum, warps and stages.
INT8_TILES = (128, 128, 64, 4, 4), (128, 128, 128, 4, 3), (256, 128, 128, 8, 3)


class Tile(NamedTuple):
    rows: int
    columns: int
    ranks: int
    warps: int = 4
    stages: int = 1
    splits: int = 1  # split-K: programs that share one tile's sum


class OuterTiles(NamedTuple):
    tile: Tile
    projection: Tile | None  # if t is read a second time for it


class MatmulTiles(NamedTuple):
    tile: Tile
    step: int
    projection: Tile | None


class RotatedTiles(NamedTuple):
    matmul: Tile
    step: int
    weight: Tile
    activations: Tile
    whole_rows: bool  # whether that tile holds a row of activations
    ragged: bool  # whether rows are padded


def power_of_two(size: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), 16), most)


def splits_to_fill(spec: Spec, programs: int, most: int, per_sm: int) -> int:
    """Splits a sum until the device is full."""
    return max(min(per_sm * spec.profile.sm_count // programs, most), 1)


def _row_tiles(spec: WeightSpec | AdapterSpec, tile: int) -> int:
    """Those that have work, if routing is even."""
    each = spec.groups.rows_each(spec.rows) if spec.groups else spec.rows
    return ceil_div(spec.rows, each) * ceil_div(each, tile)


def _rank_tile(spec: AdapterSpec) -> int:
    return power_of_two(spec.rank, 32 if spec.dtypes.adapter == torch.float32 else 128)


def _is_wide(spec: AdapterSpec) -> bool:
    """Float32 tiles take twice the shared memory."""
    return torch.float32 in (spec.dtype, spec.dtypes.adapter)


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


def _matmul(spec: WeightSpec) -> MatmulTiles | str:
    exact = spec.dtypes.input == torch.float32
    rows = spec.groups.rows_each(spec.rows) if spec.groups else spec.rows
    if rows > (8 if exact else 64):
        return "dequantizing for cuBLAS is faster"
    ranks = power_of_two(spec.rank, 32)
    if spec.transposed and exact:
        tokens, features, step, stages, per_sm = 16, 64, 32, 2, 8
    elif not spec.transposed and (
        exact or (rows == 1 and not (spec.groups and spec.groups.sorted))
    ):
        many = spec.out_width * (spec.rows if spec.groups else 1) >= 64 * spec.profile.sm_count
        tokens, features, step, stages, per_sm = (1, 16, 256, 3, 4) if many else (1, 8, 512, 1, 4)
    else:
        tokens, features, step, stages, per_sm = (
            (16, 64, 128, 3, 8) if rows <= 16 else (64, 64, 64, 4, 4)
        )
    programs = _row_tiles(spec, tokens) * ceil_div(spec.out_width, features)
    tile = Tile(
        tokens,
        features,
        ranks,
        4,
        stages,
        splits_to_fill(spec, programs, min(spec.x_width // step, 8), per_sm),
    )
    projection = _project(spec.projection()) if spec.projects else None
    return MatmulTiles(tile, step, projection)


def _fold(spec: WeightSpec) -> Tile | str:
    n, k = spec.format.out_features, spec.format.in_features
    if 32 * spec.rows * (n + k) < max(spec.rank, 16) * n * k:
        return "applying the adapter to the rows is faster"
    return Tile(32, 128, 16) if spec.rank <= 16 else Tile(64, 64, 32)


def pitch_of(spec: WeightSpec) -> int:
    """The summed width, in whole steps of any tile."""
    return ceil_div(spec.x_width, 128) * 128


def _matmul_int8(spec: WeightSpec) -> RotatedTiles:
    tokens, features, step, warps, stages = INT8_TILES[spec.tile]
    stages = min(stages, spec.profile.shared_bytes // ((tokens + features) * step))
    matmul = Tile(tokens, features, 16 if spec.rank <= 16 else 32, warps, stages)
    pitch = pitch_of(spec)
    splits = splits_to_fill(spec, ceil_div(spec.out_width, 64), MOST_SPLITS, 8)
    whole_rows = pitch <= _WHOLE_ROW
    blocks = power_of_two(pitch // BLOCK, 256) if whole_rows else 64
    return RotatedTiles(
        matmul,
        step,
        weight=Tile(64, BLOCK, 0, 4, 3, min(splits, pitch // BLOCK)),
        activations=Tile(blocks, BLOCK, 0, min(blocks // 16, 8)),
        whole_rows=whole_rows,
        ragged=pitch != spec.x_width,
    )


def _norms(spec: WeightSpec) -> Tile:
    """Each program reads all of A, and a whole row of tiles."""
    tall = spec.format.out_features >= 32 * spec.profile.sm_count
    return Tile(32 if tall else 16, 64 if torch.float32 == spec.dtypes.adapter else 128, 16)


def _expand(spec: AdapterSpec) -> Tile:
    if spec.dtypes.adapter == torch.float32:  # larger float32 tiles spill registers
        return Tile(32, 64, 16)
    if spec.rank <= 16:
        return Tile(64, 128, 16)
    return Tile(128, 128, 32, 4, 3) if spec.dtype.itemsize == 2 else Tile(64, 128, 32, 4, 3)


# Each kernel's variant for a spec, or why it has none.
_VARIANTS: dict[str, Callable[[Any], Any]] = {
    "dequantize": lambda spec: Tile(16, 256, 16),
    "fold": _fold,
    "matmul": _matmul,
    "matmul_int8": _matmul_int8,
    "norms": _norms,
    "project": _project,
    "outer": _outer,
    "expand": _expand,
    "gather": lambda spec: Tile(16, 256, 0),
    "scatter": lambda spec: Tile(16, 256, 0),
    "combine": lambda spec: Tile(1, 1024, 0),
}
KERNELS: tuple[str, ...] = tuple(_VARIANTS)


def choose(spec: Any) -> Any:
    dtypes = spec.dtypes if isinstance(spec, WeightSpec | AdapterSpec) else spec
    if spec.profile.is_cpu and torch.bfloat16 in dtypes:
        return "Triton's interpreter has no bfloat16 arithmetic"
    if isinstance(spec, AdapterSpec):
        if spec.mask == "stored":
            return "it takes only hashed masks"
        if spec.dtypes.input == torch.float32 and not (spec.mask or spec.groups):
            return "cuBLAS is faster in exact float32"
    return _VARIANTS[spec.kernel](spec)


def code_of(variant: Hashable) -> Hashable:
    if isinstance(variant, Tile):
        return variant._replace(splits=min(variant.splits, 2))
    return tuple(map(code_of, variant)) if isinstance(variant, tuple) else variant
