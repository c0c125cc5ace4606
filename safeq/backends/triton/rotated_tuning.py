"""Tile sizes for the rotated int8 product.

None was tuned on a GPU. Integer sums are exact, so the frozen product is the same with any tile,
and the first call times each of `PRODUCT_TILES`.
"""

from typing import NamedTuple

from safeq.backends.rotation import BLOCK
from safeq.backends.sizes import ceil_div
from safeq.backends.specs import WeightSpec
from safeq.backends.triton.tiles import Tile, power_of_two, splits_to_fill

MOST_SPLITS = 32
_WHOLE_ROW = 2**14  # values that one program's registers hold
# Tokens, features, the step along the sum, warps and stages.
PRODUCT_TILES = (128, 128, 64, 4, 4), (128, 128, 128, 4, 3), (256, 128, 128, 8, 3)


class RotatedTiles(NamedTuple):
    product: Tile
    step: int
    weight: Tile
    activations: Tile
    whole_rows: bool  # whether that tile holds a row of activations
    ragged: bool  # whether rows are padded


def pitch_of(spec: WeightSpec) -> int:
    """The summed width, in whole steps of any tile."""
    return ceil_div(spec.x_width, 128) * 128


def choose(spec: WeightSpec) -> RotatedTiles:
    tokens, features, step, warps, stages = PRODUCT_TILES[spec.tile]
    stages = min(stages, spec.profile.shared_bytes // ((tokens + features) * step))
    product = Tile(tokens, features, 16 if spec.rank <= 16 else 32, warps, stages)
    pitch = pitch_of(spec)
    splits = splits_to_fill(spec, ceil_div(spec.out_width, 64), MOST_SPLITS, 8)
    whole_rows = pitch <= _WHOLE_ROW
    blocks = power_of_two(pitch // BLOCK, 256) if whole_rows else 64
    return RotatedTiles(
        product,
        step,
        weight=Tile(64, BLOCK, 0, 4, 3, min(splits, pitch // BLOCK)),
        activations=Tile(blocks, BLOCK, 0, min(blocks // 16, 8)),
        whole_rows=whole_rows,
        ragged=pitch != spec.x_width,
    )
