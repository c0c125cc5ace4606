"""What `graphs="auto"` goes by: whether a graph pays, and whether the device has room for it.

All of it counts calls and bytes, and reads no clock, so that a run repeats.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch

from safeq.backends import memory
from safeq.backends.device import capturing, profile_of

# What a capture costs, with the eager run that it is checked against, in eager calls.
BLOCK_CALLS, DECODING_STEPS = 4, 8

# The host's time for one eager block in both passes, which was 9 ms without fusion beside an H200.
_HOST_SECONDS = 0.005
# A block has about 13 weights for each square of its width, and each is multiplied three times.
_FLOPS_A_WEIGHT = 13 * 3 * 2
# What an SM reaches in 16-bit matmuls, by compute capability. Other cards are near the default.
_FLOPS_AN_SM = defaultdict(lambda: 1e12, {80: 2e12, 90: 4e12, 100: 8e12, 103: 8e12})

BYTES_A_LOGIT = 16  # in 16 bits, in float32, their softmax, and its gradients
_BLOCK_BYTES = 64  # a block's activations, for each value of its hidden states
AMPLE = 2  # times an estimate
_MARGIN = 1.25  # times a measurement
_RESERVE = 2**29  # for the driver's part of the graphs, cuBLAS, and the allocator's rounding

SCARCE = "the GPU may have no memory to spare for graphs"


def waits_for_the_host(device: torch.device, tokens: int, width: int) -> bool:
    """Whether the GPU computes a block in less time than Python takes to launch it."""
    profile = profile_of(device)
    flops = profile.sm_count * _FLOPS_AN_SM[profile.capability]
    return _FLOPS_A_WEIGHT * width**2 * tokens / flops <= _HOST_SECONDS


class Pass(NamedTuple):
    """A forward pass that is about to begin, with its backward pass or its decoding steps."""

    tokens: int = 0
    width: int = 0
    blocks: int = 0
    vocabulary: int = 0
    uncheckpointed: int = 0  # blocks that keep their activations
    trains: bool = False
    longest: int = 0  # tokens that a generate() call may come to hold; 0 for other passes

    def eager_bytes(self) -> int:
        """An estimate, on the high side. Every block keeps its input, or its keys and values."""
        kept = 4 * self.width * self.blocks * max(self.tokens, self.longest)
        working = _BLOCK_BYTES * self.width * (self.uncheckpointed + 2 + 2 * self.trains)
        logits = 0 if self.longest else BYTES_A_LOGIT * self.vocabulary
        return kept + (working + logits) * self.tokens

    def graph_bytes(self, tokens: int, padded: int, width: int, trainable: int) -> int:
        """What graphs add: buffers, a pool, the run that checks them, and activations' padding."""
        values = width * (4 * padded + self.uncheckpointed * (padded - tokens))
        return AMPLE * (_BLOCK_BYTES * values + 4 * trainable)


class Room:
    """The memory that each device has beyond what the current pass needs to run eagerly."""

    def __init__(self) -> None:
        self.current, self.has_trained = Pass(), False
        self._ledgers: dict[torch.device, _Ledger] = {}

    def begin_pass(self, current: Pass) -> None:
        self.current = current
        self.has_trained |= current.trains
        for device, ledger in self._ledgers.items():
            if not capturing(device):
                ledger.begin_pass(current)

    def spare(self, device: torch.device) -> float:
        """In bytes, as the pass began."""
        return self._ledger(device).spare

    def free(self, device: torch.device) -> float:
        """In bytes, now, whatever the pass needs."""
        return self._ledger(device).free()

    def is_scarce(self, measure_again: bool = False) -> bool:
        ledgers = self._ledgers.values()
        for ledger in ledgers if measure_again else ():
            ledger.spare = ledger.free() - ledger.need
        return any(ledger.spare < 0 for ledger in ledgers)

    def _ledger(self, device: torch.device) -> "_Ledger":
        if device not in self._ledgers:
            self._ledgers[device] = _Ledger(device)
            self._ledgers[device].begin_pass(self.current)
        return self._ledgers[device]


class _Ledger:
    """One device. The largest pass of its kind so far is estimated, and the others measured."""

    def __init__(self, device: torch.device) -> None:
        self.need, self.spare = 0.0, -math.inf
        self._before: memory.Reading | None = None
        # How far use has risen in a pass. A higher peak from earlier hides it, hence two bounds.
        self._least = self._most = 0.0
        self._largest: dict[Hashable, int] = defaultdict(int)  # of the passes that are over
        self._recent: list[Pass] = []  # a stack and its embedding both announce the same pass
        try:
            self._meter: memory.Meter | None = memory.meter_for(device)
        except memory.Unmetered:
            self._meter = None

    def free(self) -> float:
        return self._meter.read(1.0).room - _RESERVE if self._meter else -math.inf

    def begin_pass(self, current: Pass) -> None:
        if self._meter is None:
            return
        before, now = self._before, self._meter.read(1.0)
        if before and now.peak > before.peak:
            self._least = max(self._least, now.peak - max(before.used, now.used))
        if before:
            self._most = max(self._most, now.peak - before.used)
        self._before = now
        self._recent.append(current)
        if len(self._recent) > 2:
            over = self._recent.pop(0)
            self._largest[_kind(over)] = max(self._largest[_kind(over)], over.eager_bytes())
        estimate = current.eager_bytes()
        need: float = AMPLE * estimate
        # A script that resets the peak in every step leaves next to nothing to measure.
        if estimate <= self._largest[_kind(current)] and self._most > estimate / 64:
            need = min(need, _MARGIN * self._most)
        self.need = max(need, _MARGIN * self._least)
        self.spare = now.room - _RESERVE - self.need


def _kind(each: Pass) -> Hashable:
    return each.trains, bool(each.longest)
