"""Tile sizes for the Triton kernels, from the problem's shape and the device's properties.

They were measured on an H100, but for row groups, which borrow the tiles of as many rows as an
expert has, and for DoRA's kernels and `transpose`, which were never timed. Kernels take the number
of rows and `splits` at run time. Segments take the tiles of one matrix of their size.
"""

from collections.abc import Callable, Hashable
from math import prod
from typing import Any, NamedTuple

import torch

from safeq.backends.specs import Spec, ceil_div
from safeq.backends.specs.adapter import AdapterSpec
from safeq.backends.specs.moe import NARROW_EXPERT, TransposeSpec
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
    programs = _row_tiles(spec, rows) * ceil_div(spec.rank, ranks) * len(spec.each())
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
    strips = sum(ceil_div(each.width, columns) for each in spec.each())
    programs = strips * ceil_div(spec.rank, ranks)
    splits = splits_to_fill(
        spec, programs, spec.rows // (256 if ranks > 32 else 512), 1 if ranks > 32 else 2
    )
    # Each expert's gradient is a sum of its own, and they fill the device.
    tile = Tile(rows, columns, ranks, 8 if ranks > 64 else 4, 3, 1 if spec.groups else splits)
    return OuterTiles(tile, _project(spec) if spec.projects and not at_once else None)


def _are_narrow_experts(spec: WeightSpec) -> bool:
    n, k = spec.format.out_features, spec.format.in_features
    return spec.groups is not None and n * k <= NARROW_EXPERT * (n + k)


def _matmul(spec: WeightSpec) -> MatmulTiles | str:
    exact = spec.dtypes.input == torch.float32
    rows = spec.groups.rows_each(spec.rows) if spec.groups else spec.rows
    if rows > (8 if exact else 64) and (exact or not _are_narrow_experts(spec)):
        return "dequantizing for cuBLAS is faster"
    if any(segment.rank not in (0, spec.rank) for segment in spec.segments):
        return "its segments' adapters differ in rank"
    ranks = power_of_two(spec.rank, 32)
    if spec.transposed and exact:
        tokens, features, step, stages, per_sm = 16, 64, 32, 2, 8
    elif not spec.transposed and (
        exact or (rows == 1 and not (spec.groups and spec.groups.sorted))
    ):
        many = spec.out_width * (spec.rows if spec.groups else 1) >= 64 * spec.profile.sm_count
        tokens, features, step, stages, per_sm = (1, 16, 256, 3, 4) if many else (1, 8, 512, 1, 4)
    elif rows > 64:  # each tile of tokens dequantizes the weight again
        tokens, features, step, stages, per_sm = 128, 64, 64, 3, 4
        ranks = 16  # more would spill registers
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
    if spec.activation and tile.splits > 1:
        return "its sums are split, so no program has a whole one for the activation"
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


def rotated_tiles(spec: WeightSpec) -> RotatedTiles:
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


def _matmul_int8(spec: WeightSpec) -> tuple[RotatedTiles, ...] | str:
    if spec.segments and (spec.transposed or spec.activation):
        return "its segments share only the rotation of their input"
    return tuple(map(rotated_tiles, spec.each()))


def _norms(spec: WeightSpec) -> Tile:
    """Each row of tiles reads all of A, so tiles are tall, and split-K fills the device.

    Triton pipelines only an innermost loop. That is the one along K if a tile has all the ranks.
    """
    wide, form = spec.dtypes.adapter == torch.float32, spec.format
    rows, ranks = (32, 16) if wide else (64, power_of_two(spec.rank, 64 if spec.rank <= 64 else 32))
    most = min(form.in_features // 128, MOST_SPLITS)
    splits = splits_to_fill(spec, ceil_div(form.out_features, rows), most, 4)
    return Tile(rows, 64, ranks, 4, 3, splits)


def _transpose(spec: TransposeSpec) -> tuple[int, ...]:
    """A box of up to 4,096 values, whose shortest side is doubled for as long as one can be."""
    box = [1, 1, 1]
    while prod(box) < 4096 and (short := [a for a in range(3) if box[a] < spec.shape[a]]):
        box[min(short, key=box.__getitem__)] *= 2
    return tuple(box)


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
    "scale": lambda spec: Tile(8, 512, 0),
    "scale_back": lambda spec: Tile(16, 256, 0),
    "project": _project,
    "outer": _outer,
    "expand": _expand,
    "gather": lambda spec: Tile(16, 256, 0),
    "scatter": lambda spec: Tile(16, 256, 0),
    "combine": lambda spec: Tile(1, 1024, 0),
    "transpose": _transpose,
    # These have one variant. Liger, attention.py and norm.py choose their tiles.
    **dict.fromkeys(("rms_norm", "rms_norm_back", "add_rms_norm"), lambda spec: ()),
    **dict.fromkeys(("gate", "gate_back", "rope", "rope_back"), lambda spec: ()),
    **dict.fromkeys(("rope_write", "attend"), lambda spec: ()),
}
KERNELS: tuple[str, ...] = tuple(_VARIANTS)
SHARED_KERNELS: tuple[str, ...] = "matmul", "matmul_int8", "project", "outer"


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
