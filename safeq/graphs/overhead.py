"""Keeps a replayed pass without checkpointing within the memory of an eager one.

Graphs hold more than eager calls do: static buffers, a pool, and activations at the padded length.
Where memory is scarce, enough blocks make up for that by recomputing their activations.
"""

import math

import torch

from safeq.memory import meters

_BYTES_A_LOGIT = 16  # in 16 bits, in float32, their softmax, and its gradients
_ROUNDING = 2**20  # torch's allocator may hand out this much more than was asked
_AMPLE = 2  # times the estimate of what the pass needs


class Overhead:
    """What one pass holds on one device beyond what an eager pass would."""

    def __init__(self, blocks: int = 0, vocabulary: int = 0) -> None:
        self._blocks, self._vocabulary = blocks, vocabulary
        self._bytes: float | None = None

    def lets_keep(self, x: torch.Tensor, padded: int, activations: int, shared: float) -> bool:
        """Whether this block may hold its activations. `shared` is the buffers' and pool's size."""
        batch, length, _ = x.shape
        if self._bytes is None:
            need = self._blocks * activations + _BYTES_A_LOGIT * self._vocabulary * batch * length
            self._bytes = shared if _room(x.device) < _AMPLE * need else -math.inf
        self._bytes += x.nbytes - activations * length / padded
        keeps = self._bytes + activations + _ROUNDING <= 0
        self._bytes += keeps * (activations + _ROUNDING)
        return keeps


def _room(device: torch.device) -> float:
    try:
        return meters.meter_for(device).read(1.0).room
    except meters.Unmetered:
        return torch.cuda.mem_get_info(device)[0]
