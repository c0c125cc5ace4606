"""A Triton kernel's tile, and the rules of thumb for sizing one."""

from typing import NamedTuple

from safeq.backends.specs import Spec


class Tile(NamedTuple):
    rows: int
    columns: int
    ranks: int
    warps: int = 4
    stages: int = 1
    splits: int = 1  # split-K: programs that share one tile's sum


def power_of_two(size: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), 16), most)


def splits_to_fill(spec: Spec, programs: int, most: int, per_processor: int) -> int:
    """Splits a sum until the device is full."""
    return max(min(per_processor * spec.profile.processors // programs, most), 1)
