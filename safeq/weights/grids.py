"""The values that a format can hold, and whether dense weights lie just beside them.

A dense merge is a decoded base plus a small adapter. Quantizing it to the nearest codes gives the
base back.
"""

import functools

import torch
from torch import Tensor

from safeq.weights.format import Kind
from safeq.weights.nibbles import CODEBOOKS

BLOCKSIZE = 64  # transformers offers no other


def blocks_of(values: Tensor, kind: Kind) -> Tensor:
    """The values of a matrix that would share a scale, as rows."""
    if kind == "int8":
        return values
    flat = values.reshape(-1)
    return flat[: len(flat) // BLOCKSIZE * BLOCKSIZE].view(-1, BLOCKSIZE)


def nearest(blocks: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """What bitsandbytes makes of float32 blocks: indices into the sorted levels, and values."""
    levels = _levels(kind).to(blocks.device)
    scales = blocks.abs().amax(1, keepdim=True)
    indices = torch.bucketize((blocks / scales).nan_to_num_(), (levels[1:] + levels[:-1]) / 2)
    return indices, levels[indices] * scales


@functools.cache
def _levels(kind: Kind) -> Tensor:
    with torch.inference_mode(False):
        if kind == "int8":
            return torch.arange(-127, 128, dtype=torch.float32, device="cpu") / 127
        return CODEBOOKS[kind].unique()
