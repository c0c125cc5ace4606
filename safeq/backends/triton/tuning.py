"""Tile sizes for the Triton kernels, from the problem's shape and the device's properties.

They were measured on an H100. Kernels take the number of rows and `parts` at run time.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from safeq.backends.hardware import ceil_div, hardware
from safeq.backends.specs import AdapterSpec, Spec, WeightSpec


class Tile(NamedTuple):
    rows: int
    columns: int
    ranks: int
    warps: int = 4
    stages: int = 1
    parts: int = 1  # programs that share one tile's sum


class Outer(NamedTuple):
    tile: Tile
    projection: Tile | None  # if t is read a second time for it


class Multiply(NamedTuple):
    tile: Tile
    step: int
    projection: Tile | None


def _power_of_two(size: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), 16), most)


def _parts(spec: Spec, programs: int, most: int, per_processor: int) -> int:
    """Splits a sum until the device is full."""
    return max(min(per_processor * hardware(spec.device).processors // programs, most), 1)


def _rank_tile(spec: AdapterSpec) -> int:
    return _power_of_two(spec.rank, 32 if spec.math.adapter == torch.float32 else 128)


def _is_wide(spec: AdapterSpec) -> bool:
    """Float32 tiles take twice the shared memory."""
    return torch.float32 in (spec.dtype, spec.math.adapter)


def _project(spec: AdapterSpec) -> Tile:
    ranks = _rank_tile(spec)
    columns = 64 if _is_wide(spec) or ranks > 32 else 128
    programs = ceil_div(spec.rows, 64) * ceil_div(spec.rank, ranks)
    return Tile(64, columns, ranks, 4, 3, _parts(spec, programs, min(spec.width // 128, 16), 2))


def _outer(spec: AdapterSpec) -> Outer:
    ranks = _rank_tile(spec)
    # Reading t once costs a quarter of it in partial sums, which pays if it overflows the L2.
    beyond_l2 = spec.rows * spec.width * spec.dtype.itemsize > hardware(spec.device).l2_bytes
    at_once = spec.projects and spec.rank <= 16 and beyond_l2 and not _is_wide(spec)
    rows, columns = (
        (32, 256) if at_once else (64, 128) if ranks > 32 and not _is_wide(spec) else (64, 64)
    )
    programs = ceil_div(spec.width, columns) * ceil_div(spec.rank, ranks)
    parts = _parts(
        spec, programs, spec.rows // (256 if ranks > 32 else 512), 1 if ranks > 32 else 2
    )
    tile = Tile(rows, columns, ranks, 8 if ranks > 64 else 4, 3, parts)
    return Outer(tile, _project(spec) if spec.projects and not at_once else None)


def _multiply(spec: WeightSpec) -> Multiply | str:
    _, n, k, *_ = spec.format
    exact = spec.math.compute == torch.float32
    if spec.rows > (8 if exact else 64):
        return "dequantizing for cuBLAS is faster"
    depth, width = (n, k) if spec.transposed else (k, n)
    ranks = _power_of_two(spec.rank, 32)
    if spec.transposed and exact:
        tokens, features, step, stages, per_processor = 16, 64, 32, 2, 8
    elif not spec.transposed and (exact or spec.rows == 1):
        many = width >= 64 * hardware(spec.device).processors
        tokens, features, step, stages, per_processor = (
            (1, 16, 256, 3, 4) if many else (1, 8, 512, 1, 4)
        )
    else:
        tokens, features, step, stages, per_processor = (
            (16, 64, 128, 3, 8) if spec.rows <= 16 else (64, 64, 64, 4, 4)
        )
    programs = ceil_div(spec.rows, tokens) * ceil_div(width, features)
    tile = Tile(
        tokens,
        features,
        ranks,
        4,
        stages,
        _parts(spec, programs, min(depth // step, 8), per_processor),
    )
    projection = _project(spec.projection()) if spec.projects else None
    return Multiply(tile, step, projection)


def _fold(spec: WeightSpec) -> Tile | str:
    _, n, k, *_ = spec.format
    if 32 * spec.rows * (n + k) < max(spec.rank, 16) * n * k:
        return "applying the adapter to the rows is faster"
    return Tile(32, 128, 16) if spec.rank <= 16 else Tile(64, 64, 32)


def code_of(variant: Hashable) -> Hashable:
    if isinstance(variant, Tile):
        return variant._replace(parts=min(variant.parts, 2))
    return tuple(map(code_of, variant)) if isinstance(variant, tuple) else variant


def choose(spec: Spec) -> Tile | Outer | Multiply | str:
    if spec.device.type == "cpu" and torch.bfloat16 in spec.math:
        return "Triton's interpreter has no bfloat16 arithmetic"
    if isinstance(spec, WeightSpec):
        if spec.kernel == "dequantize":
            return Tile(16, 256, 16)
        return _fold(spec) if spec.kernel == "fold" else _multiply(spec)
    if spec.math.compute == torch.float32 and not spec.masked:
        return "cuBLAS is faster in exact float32"
    if spec.kernel == "expand":
        if spec.math.adapter == torch.float32:  # larger float32 tiles spill registers
            return Tile(32, 64, 16)
        return Tile(64, 128, 16) if spec.rank <= 16 else Tile(128, 128, 32, 4, 3)
    return _project(spec) if spec.kernel == "project" else _outer(spec)
