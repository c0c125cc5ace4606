"""The instances that csrc/few_rows.cu and csrc/tiled.cu compile, and the shared memory they take.

Choosing must work without the extension, so its sizes are restated here. tests/kernels/
test_tuning.py holds each one equal to what the launch asks for.
"""

from typing import NamedTuple

from safeq.backends.native import Tile
from safeq.weights import Format

STEP = 64  # inputs that the tiled kernel takes at once
_DECODER_BYTES = 33872  # of the tables for 4 bits


class StepTime(NamedTuple):
    """Of one step of a block, in µs on an H100."""

    alone: float
    shared: float  # for each of several blocks on a processor


class Tiling(NamedTuple):
    """A tile of csrc/tiled.cu."""

    tile: Tile
    stages: int
    resident: int  # blocks that a processor's registers hold
    step: StepTime
    int8_step: StepTime  # going forward; transposed, int8 is as quick as 4 bits
    overhead: float  # µs for each wave of blocks
    transposes: bool
    groups: bool


NARROW, WIDE, DEEP, WIDEST, DOUBLE, DOUBLE_WIDE = FEW_ROWS_TILES = (
    Tile(16, 8, 8),
    Tile(32, 8, 4),
    Tile(32, 8, 16),
    Tile(64, 8, 8),
    Tile(32, 16, 16),
    Tile(64, 16, 8),
)
GROUPED_FEW_ROWS_TILES = (WIDE, WIDEST)

# The int8 times are fitted to benchmarks/results/h200-layers.json. It lacks the second tile, which
# decodes as many weights as its neighbours, and is given the same extra time for that.
TILINGS = (
    Tiling(Tile(128, 32, 4), 4, 3, StepTime(0.52, 0.24), StepTime(1.0, 0.52), 3.0, False, True),
    Tiling(Tile(128, 64, 4), 5, 2, StepTime(0.62, 0.33), StepTime(1.1, 0.61), 3.4, True, True),
    Tiling(Tile(128, 128, 4), 5, 1, StepTime(0.57, 0.57), StepTime(1.04, 1.04), 4.7, False, False),
    Tiling(Tile(256, 128, 8), 5, 1, StepTime(0.84, 0.84), StepTime(1.13, 1.13), 5.5, True, False),
)


def few_rows_shared_bytes(tile: Tile, form: Format) -> int:
    """`FewRows::Shared`, and the block's scales behind it."""
    partial_sums = 4 * tile.warps * tile.tokens * (tile.features + 4)
    if form.kind == "int8":
        return partial_sums
    scales = tile.features * form.in_features // form.blocksize + 12
    return max(partial_sums, _DECODER_BYTES) + 2 * (scales + scales // 64 * 4)


def tiled_shared_bytes(tiling: Tiling, form: Format) -> int:
    """`Tiled::Shared`."""
    tile, bits = tiling.tile, 8 if form.kind == "int8" else 4
    stages = tiling.stages - (bits == 8 and tile.warps == 8)
    stage = 2 * STEP * tile.tokens + STEP * bits // 8 * tile.features
    return stages * stage + 32 * (tile.features + 8) + (_DECODER_BYTES if bits == 4 else 2)
