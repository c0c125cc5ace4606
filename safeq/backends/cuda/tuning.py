"""Which CUDA kernel takes a product, and in what tiles.

The costs were measured on an H100 and an H200, without row groups. Other devices scale them by
their number of processors, and row groups by their number of tiles.
"""

import torch

from safeq.backends.cuda import tiles
from safeq.backends.cuda.tiles import STEP, TILINGS, Tiling
from safeq.backends.native import Tile, Variant
from safeq.backends.sizes import ceil_div
from safeq.backends.specs import WeightSpec

MOST_ROWS = 512  # where an H100's fused product and its dense one take the same time
_H100_BANDWIDTH = 3.35e12 / 132  # bytes a second for each processor
_MOST_RANK = 1024  # keeps offsets into the adapter within 32 bits
_MOST_ROW_TILES = 65535  # CUDA's limit on the few-rows kernel's second grid axis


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


def _few_rows_tile(spec: WeightSpec) -> Tile:
    """The smaller a tile, the more blocks to fill the device, but the more often x is read."""
    n, rows, processors = spec.format.out_features, _rows_each(spec), spec.profile.processors
    blocks_of_32 = n * _row_tiles(spec, 8) / 32 / processors
    if spec.groups is None:
        if blocks_of_32 <= 0.5 or (blocks_of_32 <= 1 and rows * spec.x_width <= 2**15):
            return tiles.NARROW
        if blocks_of_32 <= 1:
            return tiles.DEEP
        if rows > 8:
            return tiles.DOUBLE if n * ceil_div(rows, 16) <= 32 * processors else tiles.DOUBLE_WIDE
    return tiles.WIDEST if rows > 4 or 1 < blocks_of_32 <= 2 else tiles.WIDE


def _few_rows(spec: WeightSpec) -> Variant | str:
    form, tile = spec.format, _few_rows_tile(spec)
    experts = spec.groups.size if spec.groups else 1
    if spec.rows + experts >= _MOST_ROW_TILES:
        return "it has too many rows"
    if form.kind != "int8":
        scales = ceil_div(experts * form.out_features * form.in_features, form.blocksize)
        if scales % 4 or 0 < form.nested_blocksize < 4:
            return "its scales do not come in fours"
    if tiles.few_rows_shared_bytes(tile, form) > spec.profile.shared_bytes:
        return "its rows' scales do not fit in shared memory"
    return Variant(tile, xa_splits=min(ceil_div(form.in_features, 1024), 4))


def tiled_time(spec: WeightSpec, tiling: Tiling, splits: int) -> float:
    """In µs on an H100 with this device's processors and shared memory."""
    gpu, tile, width = spec.profile, tiling.tile, spec.out_width
    fitting = gpu.shared_bytes // tiles.tiled_shared_bytes(tiling, spec.format)
    resident = min(tiling.resident, fitting)
    blocks = ceil_div(width, tile.features) * _row_tiles(spec, tile.tokens) * splits
    load = ceil_div(blocks, gpu.processors)
    if resident > 1 and 2 * blocks > gpu.processors:
        load = max(load, 2)  # blocks crowd onto the processors that the projection leaves free
    waves = ceil_div(load, resident)
    cost = tiling.int8_step if spec.format.kind == "int8" and not spec.transposed else tiling.step
    step = max(waves * cost.alone, load * cost.shared)
    summing = 1.5 + splits * spec.rows * width * 2e-6 if splits > 1 else 0
    return ceil_div(spec.x_width // STEP, splits) * step + waves * tiling.overhead + summing


def _most_rows(spec: WeightSpec, tokens: int) -> float:
    """Beyond these, dequantizing for cuBLAS is faster than fusing in tiles of so many tokens.

    Fusing saves writing the dense weight and reading it back, which costs bandwidth. It decodes
    the weight again for each tile of tokens, which costs the processors' time. So it wins to more
    rows where a processor has less bandwidth, unless the dense weight stays in the L2.
    """
    gpu, form, gain = spec.profile, spec.format, 1.0
    if gpu.memory_bytes_per_second and 2 * form.out_features * form.in_features > gpu.l2_bytes:
        gain = _H100_BANDWIDTH * gpu.processors / gpu.memory_bytes_per_second
    # Only the H100's limit is measured, so the others are rounded down and kept close to it.
    halves = int(gain * tokens / 64 + 0.01)
    return MOST_ROWS * min(max(halves, 1 if spec.groups else 2), 4) / 2


def _tiled(spec: WeightSpec) -> Variant | str:
    form, gpu, rows = spec.format, spec.profile, _rows_each(spec)
    if form.in_features % STEP or spec.x_width % STEP or form.blocksize == 32:
        return f"its sizes and blocksize are not all multiples of {STEP}"
    tilings = [
        tiling
        for tiling in TILINGS
        if (tiling.transposes or not spec.transposed)
        and (tiling.groups or not spec.groups)
        and 4 * tiling.tile.tokens >= min(rows, 256)
        and tiles.tiled_shared_bytes(tiling, form) <= gpu.shared_bytes
    ]
    if not tilings:
        return "the device has too little shared memory"
    if rows > _most_rows(spec, max(tiling.tile.tokens for tiling in tilings)):
        return "dequantizing for cuBLAS is faster"
    options = ((tiling, splits) for tiling in tilings for splits in (1, 2, 3, 4, 6, 8, 16))
    tiling, splits = min(options, key=lambda option: tiled_time(spec, *option))
    projected_tokens = 8 if spec.rows <= 64 and not spec.groups else 32  # as in csrc/project.cu
    projecting_blocks = _row_tiles(spec, projected_tokens) * ceil_div(spec.rank, 16)
    xa_splits = min(gpu.processors // max(projecting_blocks, 1), form.in_features // 512, 8)
    return Variant(tiling.tile, splits, max(xa_splits, 1))


def _multiply(spec: WeightSpec) -> Variant | str:
    if spec.rank > _MOST_RANK:
        return f"the rank is above {_MOST_RANK}"
    if spec.transposed and spec.bias_dtype and not spec.groups:
        return "its transposed product takes a bias only for experts"
    variant = _tiled(spec)
    # The few-rows kernel starts faster, but reads the weight again for every 16 rows, and an
    # expert's for every 8.
    most_rows = 32 if spec.x_width * spec.out_width <= 2**22 else 16
    most_rows = 64 if isinstance(variant, str) else 8 if spec.groups else most_rows
    if _rows_each(spec) <= most_rows and not spec.transposed:
        few_rows = _few_rows(spec)
        variant = variant if isinstance(few_rows, str) else few_rows
    if isinstance(variant, str) or spec.projects:
        return variant
    return variant._replace(xa_splits=1)


def _fold(spec: WeightSpec) -> Variant | str:
    n, k, math = spec.format.out_features, spec.format.in_features, spec.math
    if k % 64 or spec.format.blocksize == 32 or spec.rank > 128 or math.adapter != math.input:
        return "it has no kernel for this weight and adapter"
    if spec.rank > 32 and 256 * spec.rows * (n + k) < spec.rank * n * k:
        return "applying the adapter to the rows is faster"
    return Variant(Tile(256 if n * k >= 2**24 else 128))


def code_of(variant: Variant) -> tuple[Tile, bool]:
    return variant.tile, variant.splits > 1


def choose(spec: WeightSpec) -> Variant | str:
    if spec.kernel == "dequantize":
        return Variant()
    if spec.math.input == torch.float32:
        return "it multiplies only in 16 bits"
    if spec.format.layout != "row" or spec.format.in_features % 32:
        return "its rows are tiled or not a multiple of 32 long"
    return _fold(spec) if spec.kernel == "fold" else _multiply(spec)
