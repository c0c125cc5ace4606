"""Which CUDA kernel takes a matmul, and in what tiles.

The costs were measured on an H100 and an H200, without row groups. Other devices scale them by
their number of SMs, and row groups by their number of tiles.

Choosing must work without the extension, so the instances that csrc/gemv.cu and csrc/tiled.cu
compile, and the shared memory that they take, are restated here. tests/kernels/test_tuning.py holds
each size equal to what the launch asks for.
"""

import math
from typing import NamedTuple

import torch

from safeq.backends.native import Tile, Variant
from safeq.backends.specs import ceil_div
from safeq.backends.specs.moe import NARROW_EXPERT
from safeq.backends.specs.weight import WeightSpec
from safeq.weights import Format

MOST_ROWS = 512  # where an H100's fused matmul and its dense one take the same time
_H100_BANDWIDTH = 3.35e12 / 132  # bytes a second for each SM
_MOST_RANK = 1024  # keeps offsets into the adapter within 32 bits
_MOST_WEIGHTS = 2**37  # likewise for their runs of 32
_MOST_ROW_TILES = 65535  # CUDA's limit on the GEMV kernel's second grid axis

K_STEP = 64  # inputs that the tiled kernel takes at once
_DEQUANTIZER_BYTES = 33872  # of the tables for 4 bits


class KStepTime(NamedTuple):
    """Of one step of a block along the sum, in µs on an H100."""

    alone: float
    shared: float  # for each of several blocks on an SM


class Tiling(NamedTuple):
    """A tile of csrc/tiled.cu."""

    tile: Tile
    stages: int
    resident: int  # blocks that an SM's registers hold
    step: KStepTime
    int8_step: KStepTime  # going forward; transposed, int8 is as quick as 4 bits
    overhead: float  # µs for each wave of blocks
    transposes: bool
    groups: bool


NARROW, WIDE, DEEP, WIDEST, DOUBLE, DOUBLE_WIDE = GEMV_TILES = (
    Tile(16, 8, 8),
    Tile(32, 8, 4),
    Tile(32, 8, 16),
    Tile(64, 8, 8),
    Tile(32, 16, 16),
    Tile(64, 16, 8),
)
GROUPED_GEMV_TILES = (WIDE, WIDEST)
GATED_GEMV_TILES = (NARROW, WIDE, DEEP, WIDEST, DOUBLE)

# The int8 times are fitted to benchmarks/results/h200-layers.json. It lacks the second tile, which
# dequantizes as many weights as its neighbours, and is given the same extra time for that.
TILINGS = (
    Tiling(Tile(128, 32, 4), 4, 3, KStepTime(0.52, 0.24), KStepTime(1.0, 0.52), 3.0, False, True),
    Tiling(Tile(128, 64, 4), 5, 2, KStepTime(0.62, 0.33), KStepTime(1.1, 0.61), 3.4, True, True),
    Tiling(
        Tile(128, 128, 4), 5, 1, KStepTime(0.57, 0.57), KStepTime(1.04, 1.04), 4.7, False, False
    ),
    Tiling(Tile(256, 128, 8), 5, 1, KStepTime(0.84, 0.84), KStepTime(1.13, 1.13), 5.5, True, False),
)


def gemv_shared_bytes(tile: Tile, form: Format) -> int:
    """`Gemv::Shared`, and the block's scales behind it."""
    partial_sums = 4 * tile.warps * tile.tokens * (tile.features + 4)
    if form.bits == 8:
        return partial_sums
    scales = tile.features * form.in_features // form.blocksize + 12
    return max(partial_sums, _DEQUANTIZER_BYTES) + 2 * (scales + scales // 64 * 4)


def tiled_shared_bytes(tiling: Tiling, form: Format) -> int:
    """`Tiled::Shared`."""
    tile, bits = tiling.tile, form.bits
    stages = tiling.stages - (bits == 8 and tile.warps == 8)
    stage = 2 * K_STEP * tile.tokens + K_STEP * bits // 8 * tile.features
    return stages * stage + 32 * (tile.features + 8) + (_DEQUANTIZER_BYTES if bits == 4 else 2)


def _rows_each(spec: WeightSpec) -> int:
    """The rows that are multiplied by one matrix."""
    return spec.groups.rows_each(spec.rows) if spec.groups else spec.rows


def _row_tiles(spec: WeightSpec, tokens: int) -> int:
    """How many have work. On average, an expert's last tile is half full."""
    if spec.groups is None:
        return ceil_div(spec.rows, tokens)
    if not spec.groups.sorted:
        return spec.rows
    experts = min(spec.groups.size, spec.rows)
    return max(experts, spec.rows // tokens + experts // 2)


def _gemv_tile(spec: WeightSpec) -> Tile:
    """The smaller a tile, the more blocks to fill the device, but the more often x is read."""
    rows, sm_count = _rows_each(spec), spec.profile.sm_count
    # With an activation, one block takes the same features of both segments.
    n = spec.segments[0].width if spec.activation else spec.format.out_features
    blocks_of_32 = n * _row_tiles(spec, 8) / 32 / sm_count
    if spec.groups is None:
        if blocks_of_32 <= 0.5 or (blocks_of_32 <= 1 and rows * spec.x_width <= 2**15):
            return NARROW
        if blocks_of_32 <= 1:
            return DEEP
        if rows > 8:
            return DOUBLE if n * ceil_div(rows, 16) <= 32 * sm_count else DOUBLE_WIDE
    return WIDEST if rows > 4 or 1 < blocks_of_32 <= 2 else WIDE


def _gemv(spec: WeightSpec) -> Variant | str:
    form, tile = spec.format, _gemv_tile(spec)
    experts = spec.groups.size if spec.groups else 1
    if spec.rows + experts >= _MOST_ROW_TILES:
        return "it has too many rows"
    if form.bits == 4:
        sizes = (experts * own.format.out_features * form.in_features for own in spec.each())
        if any(ceil_div(n, form.blocksize) % 4 for n in sizes) or 0 < form.nested_blocksize < 4:
            return "its scales do not come in fours"
    if gemv_shared_bytes(tile, form) > spec.profile.shared_bytes:
        return "its rows' scales do not fit in shared memory"
    return Variant(tile, xa_splits=min(ceil_div(form.in_features, 1024), 4))


def _longest_split(spec: WeightSpec, splits: int) -> int:
    """In steps. Transposed segments share out the splits, as in csrc/tiled_splits.cuh."""
    widths = [segment.width for segment in spec.segments if spec.transposed] or [spec.x_width]
    shares = [1] * len(widths)
    for _ in range(splits - len(widths)):
        shares[max(range(len(widths)), key=lambda i: widths[i] / shares[i])] += 1
    return max(ceil_div(w // K_STEP, share) for w, share in zip(widths, shares, strict=True))


def tiled_time(spec: WeightSpec, tiling: Tiling, splits: int) -> float:
    """In µs on an H100 with this device's SMs and shared memory."""
    gpu, tile, width = spec.profile, tiling.tile, spec.out_width
    fitting = gpu.shared_bytes // tiled_shared_bytes(tiling, spec.format)
    resident = min(tiling.resident, fitting)
    blocks = ceil_div(width, tile.features) * _row_tiles(spec, tile.tokens) * splits
    load = ceil_div(blocks, gpu.sm_count)
    if resident > 1 and 2 * blocks > gpu.sm_count:
        load = max(load, 2)  # blocks crowd onto the SMs that the projection leaves free
    waves = ceil_div(load, resident)
    cost = tiling.int8_step if spec.format.bits == 8 and not spec.transposed else tiling.step
    step = max(waves * cost.alone, load * cost.shared)
    summing = 1.5 + splits * spec.rows * width * 2e-6 if splits > 1 else 0
    steps = ceil_div(spec.x_width // K_STEP, splits) * step
    if spec.segments:
        steps = max(steps, _longest_split(spec, splits) * cost.alone)
    return steps + waves * tiling.overhead + summing


def _most_rows(spec: WeightSpec, tokens: int) -> float:
    """Beyond these, dequantizing for cuBLAS is faster than fusing in tiles of so many tokens.

    Fusing saves writing the dense weight and reading it back, which costs bandwidth. It dequantizes
    the weight again for each tile of tokens, which costs the SMs' time. So it wins to more rows
    where an SM has less bandwidth, unless the dense weight stays in the L2.

    Experts' rows must also be moved for cuBLAS, which takes back a share of what it gains on each.
    """
    gpu, k, gain = spec.profile, spec.format.in_features, 1.0
    n = max(own.format.out_features for own in spec.each())
    if gpu.memory_bytes_per_second and 2 * n * k > gpu.l2_bytes:
        gain = _H100_BANDWIDTH * gpu.sm_count / gpu.memory_bytes_per_second
    # Only the H100's limit is measured, so the others are rounded down and kept close to it.
    halves = int(gain * tokens / 64 + 0.01)
    rows = MOST_ROWS * min(max(halves, 1 if spec.groups else 2), 4) / 2
    kept = 1 - NARROW_EXPERT * (n + k) / (n * k) if spec.groups else 1
    return rows / kept if kept > 0 else math.inf


def _tiled(spec: WeightSpec) -> Variant | str:
    form, gpu, rows = spec.format, spec.profile, _rows_each(spec)
    if form.in_features % K_STEP or any(own.x_width % K_STEP for own in spec.each()):
        return f"its sizes are not all multiples of {K_STEP}"
    tilings = [
        tiling
        for tiling in TILINGS
        if (tiling.transposes or not spec.transposed)
        and (tiling.groups or not spec.groups)
        and 4 * tiling.tile.tokens >= min(rows, 256)
        and tiled_shared_bytes(tiling, form) <= gpu.shared_bytes
    ]
    if not tilings:
        return "the device has too little shared memory"
    if rows > _most_rows(spec, max(tiling.tile.tokens for tiling in tilings)):
        return "dequantizing for cuBLAS is faster"
    fewest = len(spec.segments) if spec.transposed else 1  # a split lies within one segment
    options = (
        (tiling, splits)
        for tiling in tilings
        for splits in (1, 2, 3, 4, 6, 8, 16)
        if splits >= fewest
    )
    tiling, splits = min(options, key=lambda option: tiled_time(spec, *option))
    projected_tokens = 8 if spec.rows <= 64 and not spec.groups else 32  # as in csrc/project.cu
    rank_tiles = sum(ceil_div(own.rank, 16) for own in spec.each())
    projecting_blocks = _row_tiles(spec, projected_tokens) * rank_tiles
    xa_splits = min(gpu.sm_count // max(projecting_blocks, 1), form.in_features // 512, 8)
    return Variant(tiling.tile, splits, max(xa_splits, 1))


def _matmul(spec: WeightSpec) -> Variant | str:
    if spec.rank > _MOST_RANK:
        return f"the rank is above {_MOST_RANK}"
    if spec.transposed and spec.bias_dtype and not spec.groups:
        return "its transposed matmul takes a bias only for experts"
    variant = _tiled(spec)
    # The GEMV kernel starts faster, but reads the weight again for every 16 rows, and an
    # expert's for every 8.
    most_rows = 32 if spec.x_width * spec.out_width <= 2**22 else 16
    most_rows = 64 if isinstance(variant, str) else 8 if spec.groups else most_rows
    if _rows_each(spec) <= most_rows and not spec.transposed:
        gemv = _gemv(spec)
        variant = variant if isinstance(gemv, str) else gemv
    if isinstance(variant, str):
        return variant
    # The widest GEMV tile has no registers for an activation. The tiled kernel leaves it to the one
    # that sums its splits.
    if spec.activation and variant.tile not in GATED_GEMV_TILES and variant.splits == 1:
        return "its best tile applies no activation"
    return variant if spec.projects else variant._replace(xa_splits=1)


def _fold(spec: WeightSpec) -> Variant | str:
    n, k, dtypes = spec.format.out_features, spec.format.in_features, spec.dtypes
    if k % 64 or spec.rank > 128 or dtypes.adapter != dtypes.input:
        return "it has no kernel for this weight and adapter"
    if spec.rank > 32 and 256 * spec.rows * (n + k) < spec.rank * n * k:
        return "applying the adapter to the rows is faster"
    return Variant(Tile(256 if n * k >= 2**24 else 128))


def code_of(variant: Variant) -> tuple[Tile, bool]:
    return variant.tile, variant.splits > 1


def choose(spec: WeightSpec) -> Variant | str:
    if spec.kernel == "dequantize":
        return Variant()
    if spec.dtypes.input == torch.float32:
        return "it multiplies only in 16 bits"
    if spec.format.layout != "row" or spec.format.in_features % 32:
        return "its rows are tiled or not a multiple of 32 long"
    experts = spec.groups.size if spec.groups else 1
    if experts * spec.format.out_features * spec.format.in_features >= _MOST_WEIGHTS:
        return "it has too many weights"
    return _fold(spec) if spec.kernel == "fold" else _matmul(spec)
