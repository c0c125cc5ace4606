"""Tile sizes for the Triton kernels, from the problem's shape and the device's properties."""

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


def _ranks(rank: int, most: int) -> int:
    return min(max(1 << (rank - 1).bit_length(), 16), most)


def _parts(spec: Spec, programs: int, steps: int, per_processor: int) -> int:
    """Splits a sum until the device is full."""
    return max(min(per_processor * hardware(spec.device).processors // programs, steps), 1)


def _project(spec: AdapterSpec) -> Tile:
    ranks = _ranks(spec.rank, 64)
    programs = ceil_div(spec.rows, 64) * ceil_div(spec.rank, ranks)
    return Tile(64, 64, ranks, stages=3, parts=_parts(spec, programs, min(spec.width // 128, 16), 2))


def _outer(spec: AdapterSpec) -> Outer:
    ranks = _ranks(spec.rank, 64)
    programs = ceil_div(spec.width, 64) * ceil_div(spec.rank, ranks)
    tile = Tile(64, 64, ranks, stages=3, parts=_parts(spec, programs, spec.rows // 64, 2))
    return Outer(tile, _project(spec) if spec.projects and spec.rank > 16 else None)


def _multiply(spec: WeightSpec) -> Multiply | str:
    kind, n, k, *_ = spec.format
    if spec.rows > 64:
        return "dequantizing for cuBLAS is faster"
    depth, width = (n, k) if spec.transposed else (k, n)
    tokens = 1 if spec.rows == 1 else _ranks(spec.rows, 64)
    programs = ceil_div(spec.rows, tokens) * ceil_div(width, 64)
    tile = Tile(tokens, 64, _ranks(spec.rank, 32), stages=3, parts=_parts(spec, programs, depth // 128, 4))
    projection = _project(spec.projection()) if spec.rank and not spec.given_low else None
    return Multiply(tile, 128, projection)


def choose(spec: Spec) -> Tile | Outer | Multiply | str:
    if isinstance(spec, WeightSpec):
        return _multiply(spec) if spec.kernel == "multiply" else Tile(32, 128, _ranks(spec.rank, 32))
    if spec.kernel == "expand":
        return Tile(64, 128, _ranks(spec.rank, 32))
    return _project(spec) if spec.kernel == "project" else _outer(spec)
