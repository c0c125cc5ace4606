"""Which CUDA kernel takes a product, and in what tiles."""

from typing import NamedTuple

import torch

from safeq.backends.hardware import ceil_div, hardware
from safeq.backends.specs import WeightSpec


class Variant(NamedTuple):
    tile: tuple[int, ...] = ()
    splits: int = 1
    low_parts: int = 1
    prefetch: int = 0


def choose(spec: WeightSpec) -> Variant | str:
    if spec.kernel == "dequantize":
        return Variant()
    return "not tuned"
