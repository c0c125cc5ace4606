"""Which CUDA kernel takes a product, and in what tiles.

The costs were measured on an H100. Other devices scale them by their number of processors.
"""

from typing import NamedTuple

import torch

from safeq.backends.native import Tile, Variant
from safeq.backends.profile import DeviceProfile
from safeq.backends.sizes import ceil_div
from safeq.backends.specs import WeightSpec

STEP = 64  # inputs that the tiled kernel takes at once
MOST_ROWS = 512
_TABLE_BYTES = 33872  # of the 4-bit decoder in shared memory
_MOST_RANK = 1024  # keeps offsets into the adapter within 32 bits


class Tiling(NamedTuple):
    """A tile of csrc/tiled.cu. Times are in µs."""

    tile: Tile
    stages: int
    resident: int  # blocks that a processor's registers hold
    step_alone: float
    step_shared: float  # for each of several blocks on a processor
    overhead: float
    transposes: bool


# The instances in csrc/few_rows.cu and csrc/tiled.cu.
FEW_ROWS_TILES = (
    Tile(16, 8, 8),
    Tile(32, 8, 4),
    Tile(32, 8, 16),
    Tile(64, 8, 8),
    Tile(32, 16, 16),
    Tile(64, 16, 8),
)
TILINGS = (
    Tiling(Tile(128, 32, 4), 4, 3, 0.52, 0.24, 3.0, False),
    Tiling(Tile(128, 64, 4), 5, 2, 0.62, 0.33, 3.4, True),
    Tiling(Tile(128, 128, 4), 5, 1, 0.57, 0.57, 4.7, False),
    Tiling(Tile(256, 128, 8), 5, 1, 0.84, 0.84, 5.5, True),
)


def _few_rows_tile(spec: WeightSpec, gpu: DeviceProfile) -> Tile:
    """The smaller a tile, the more blocks to fill the device, but the more often x is read."""
    _, n, k, *_ = spec.format
    narrow, wide, deep, widest, double, double_wide = FEW_ROWS_TILES
    blocks_of_32 = n * ceil_div(spec.rows, 8) / 32 / gpu.processors
    if blocks_of_32 <= 0.5 or (blocks_of_32 <= 1 and spec.rows * k <= 2**15):
        return narrow
    if blocks_of_32 <= 1:
        return deep
    if spec.rows > 8:
        return double if n * ceil_div(spec.rows, 16) <= 32 * gpu.processors else double_wide
    return widest if spec.rows > 4 or blocks_of_32 <= 2 else wide


def _few_rows(spec: WeightSpec, gpu: DeviceProfile) -> Variant | str:
    kind, n, k, _, blocksize, nested_blocksize, _ = spec.format
    tile = _few_rows_tile(spec, gpu)
    if kind != "int8":
        if ceil_div(n * k, blocksize) % 4 or 0 < nested_blocksize < 4:
            return "its scales do not come in fours"
        if _TABLE_BYTES + 2.2 * tile.features * k / blocksize > gpu.shared_bytes:
            return "its rows' scales do not fit in shared memory"
    return Variant(tile, xa_splits=min(ceil_div(k, 1024), 4))


def _shared_bytes(tiling: Tiling, bits: int) -> int:
    """The size of `Tiled::Shared`."""
    features, tokens, warps = tiling.tile
    stages = tiling.stages - (bits == 8 and warps == 8)
    return (
        stages * (128 * tokens + 8 * bits * features)
        + 32 * (features + 8)
        + (_TABLE_BYTES if bits == 4 else 2)
    )


def _tiled_time(spec: WeightSpec, gpu: DeviceProfile, tiling: Tiling, splits: int) -> float:
    kind, n, k, *_ = spec.format
    depth, width = (n, k) if spec.transposed else (k, n)
    resident = min(
        tiling.resident, gpu.shared_bytes // _shared_bytes(tiling, 8 if kind == "int8" else 4)
    )
    blocks = (
        ceil_div(width, tiling.tile.features) * ceil_div(spec.rows, tiling.tile.tokens) * splits
    )
    load = ceil_div(blocks, gpu.processors)
    if resident > 1 and 2 * blocks > gpu.processors:
        load = max(load, 2)  # blocks crowd onto the processors that the projection leaves free
    waves = ceil_div(load, resident)
    step = max(waves * tiling.step_alone, load * tiling.step_shared)
    summing = 1.5 + splits * spec.rows * width * 2e-6 if splits > 1 else 0
    return ceil_div(depth // STEP, splits) * step + waves * tiling.overhead + summing


def _tiled(spec: WeightSpec, gpu: DeviceProfile) -> Variant | str:
    kind, n, k, _, blocksize, *_ = spec.format
    if k % STEP or (spec.transposed and n % STEP) or blocksize == 32:
        return f"its sizes and blocksize are not all multiples of {STEP}"
    # Fusing saves a pass over the weight and a launch, but multiplies more slowly than cuBLAS.
    if spec.rows > MOST_ROWS:
        return "dequantizing for cuBLAS is faster"
    bits = 8 if kind == "int8" else 4
    options = [
        (tiling, splits)
        for tiling in TILINGS
        if (tiling.transposes or not spec.transposed)
        and 4 * tiling.tile.tokens >= min(spec.rows, 256)
        and _shared_bytes(tiling, bits) <= gpu.shared_bytes
        for splits in (1, 2, 3, 4, 6, 8, 16)
    ]
    if not options:
        return "the device has too little shared memory"
    tiling, splits = min(options, key=lambda option: _tiled_time(spec, gpu, *option))
    projecting_blocks = ceil_div(spec.rows, 8 if spec.rows <= 64 else 32) * ceil_div(spec.rank, 16)
    return Variant(
        tiling.tile, splits, max(min(gpu.processors // max(projecting_blocks, 1), k // 512, 8), 1)
    )


def _multiply(spec: WeightSpec, gpu: DeviceProfile) -> Variant | str:
    _, n, k, *_ = spec.format
    if spec.rank > _MOST_RANK:
        return f"the rank is above {_MOST_RANK}"
    variant = _tiled(spec, gpu)
    # The few-rows kernel starts faster, but reads the weight again for every 16 rows.
    most_rows = 64 if isinstance(variant, str) else 32 if n * k <= 2**22 else 16
    if spec.rows <= most_rows and not spec.transposed:
        few_rows = _few_rows(spec, gpu)
        variant = variant if isinstance(few_rows, str) else few_rows
    if isinstance(variant, str) or spec.projects:
        return variant
    return variant._replace(xa_splits=1)


def _fold(spec: WeightSpec, gpu: DeviceProfile) -> Variant | str:
    _, n, k, _, blocksize, *_ = spec.format
    if k % 64 or blocksize == 32 or spec.rank > 128 or spec.math.adapter != spec.math.input:
        return "it has no kernel for this weight and adapter"
    if spec.rank > 32 and 256 * spec.rows * (n + k) < spec.rank * n * k:
        return "applying the adapter to the rows is faster"
    return Variant(Tile(256 if n * k >= 2**24 else 128))


def code_of(variant: Variant) -> tuple[Tile, bool]:
    return variant.tile, variant.splits > 1


def choose(spec: WeightSpec) -> Variant | str:
    if spec.kernel == "dequantize":
        return Variant()
    if spec.groups is not None:
        return "it has no kernel for row groups"
    if spec.math.input == torch.float32:
        return "it multiplies only in 16 bits"
    if spec.format.layout != "row" or spec.format.in_features % 32:
        return "its rows are tiled or not a multiple of 32 long"
    return (_fold if spec.kernel == "fold" else _multiply)(spec, spec.profile)
