"""One module's graphs, bounded in number, and the lengths for which they are captured."""

import dataclasses
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch import nn

from safeq.errors import describe, let_interrupts_through
from safeq.graphs.capture import NotReplayable
from safeq.graphs.key import State, StateReader
from safeq.graphs.validation import SelfModifying

Entry = TypeVar("Entry")

CAPACITY = 32
# A capture costs about three eager calls, so a full cache that admits a newcomer this rarely
# cannot thrash.
PATIENCE = 32

_SMALLEST_BUCKET = 64
_MOST_COUNTED = 4096  # shapes and states that are waiting
_CALLS_A_SCAN = 16  # so that scans which lead to no replay take a few percent of the time


class NotYet(NotReplayable):
    """The call runs eagerly, and a later one like it may be captured."""


@dataclasses.dataclass
class ReplayCounts:
    captured: int = 0
    replayed: int = 0
    recomputed: int = 0  # of those replayed
    waited: int = 0  # ran eagerly, since a capture would not have paid yet
    eager: Counter[str] = dataclasses.field(default_factory=Counter)  # by reason


class GraphCache(Generic[Entry]):
    """The least recently used entry leaves first. A refusal is remembered like a graph.

    With a `cost`, as under "auto", it takes only the libraries' code, and captures a call once that
    many like it have run eagerly, or once replays have saved that much.
    """

    def __init__(self, module: nn.Module, counts: ReplayCounts, cost: int = 0) -> None:
        self._entries: OrderedDict[tuple[State, Hashable], Entry | str] = OrderedDict()
        # Keys hold the quantized weights, which must not outlive their layers' use of them.
        self.reader = StateReader(module, self._entries.clear, libraries_only=bool(cost))
        self._counts, self._cost = counts, cost
        self._calls_since_capture = 0
        self._modifies_itself = False
        self._seen: dict[Hashable, float] = {}  # eager calls, by shape or by a state's hash
        self._calls = self._replays = 0
        self._saved = 0.0  # eager calls' worth

    def __len__(self) -> int:
        return len(self._entries)

    def drop_graphs(self) -> None:
        for key in [key for key, entry in self._entries.items() if not isinstance(entry, str)]:
            del self._entries[key]

    def count(self, call: Hashable) -> None:
        """Raises unless it pays to read the module's state for this call."""
        if self._modifies_itself:
            raise SelfModifying
        if self._cost:
            self._calls += 1
            self._wait_for(call)
            if (self.reader.scans - self._replays - 8) * _CALLS_A_SCAN > self._calls:
                raise NotReplayable("the module's attributes change from call to call")

    def has(self, state: State, call: Hashable) -> bool:
        """Whether there is a graph. Raises unless there is one, or `fetch` should capture one."""
        entry = self._entries.get((state, call))
        if isinstance(entry, str):
            self._entries.move_to_end((state, call))
            raise NotReplayable(entry)
        if entry is None and self._cost and self._entries:
            self._wait_for(hash(state))
        return entry is not None

    def _wait_for(self, what: Hashable) -> None:
        if len(self._seen) > _MOST_COUNTED:
            self._seen.clear()
        seen = self._seen[what] = self._seen.get(what, 0) + 1
        if seen <= self._cost:
            if self._saved < self._cost:
                raise NotYet
            self._seen[what] = math.inf

    def fetch(self, state: State, call: Hashable, capture: Callable[[bool], Entry]) -> Entry:
        """`capture` is told whether to look for host access, which is done once for a state."""
        self._calls_since_capture += 1
        key = state, call
        entry = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = self._admit(state, capture)
        else:
            self._entries.move_to_end(key)
        if isinstance(entry, str):
            raise NotReplayable(entry)
        self._replays += 1
        self._saved += 0.5
        return entry

    def _admit(self, state: State, capture: Callable[[bool], Entry]) -> Entry | str:
        if len(self._entries) >= CAPACITY:
            if self._calls_since_capture < PATIENCE:
                raise NotReplayable(f"more than {CAPACITY} shapes and model states are in use")
            self._entries.popitem(last=False)
        self._calls_since_capture = 0
        is_new = all(isinstance(e, str) or s != state for (s, _), e in self._entries.items())
        try:
            try:
                entry = capture(is_new)
            except torch.OutOfMemoryError:  # in a capture the allocator cannot give up its cache
                torch.cuda.empty_cache()
                entry = capture(is_new)
        except NotYet:
            raise
        except NotReplayable as reason:
            self._modifies_itself = isinstance(reason, SelfModifying)
            self._cost *= 2  # other shapes are likely to fail too
            return str(reason)
        except Exception as error:  # if it is the user's own, the eager call raises it again
            let_interrupts_through(error)
            self._cost *= 2
            return f"capture failed with {describe(error)}"
        self._counts.captured += 1
        self._saved = max(self._saved - self._cost, 0)
        self._seen[hash(state)] = math.inf
        return entry


def training_length(length: int) -> int:
    """About every 64 up to 1,024, then eight to each doubling: padding is paid for in full."""
    bucket = _round_up(length, per_doubling=8)
    if bucket % 128 != 64 or length == bucket:
        return bucket
    # At odd multiples of 64, cuDNN's masked attention gives NaN gradients for a query whose scores
    # are all very low (torch 2.11 to 2.13 on Hopper). Left padding and Qwen2.5 both have those.
    return bucket - 8 if length <= bucket - 8 else bucket + 64


def cache_length(length: int) -> int:
    """Multiples of 64 up to 512, then four to each doubling: only attention reads the padding."""
    return _round_up(length, per_doubling=4)


def _round_up(length: int, per_doubling: int) -> int:
    step = max(_SMALLEST_BUCKET, (1 << (length - 1).bit_length()) // 2 // per_doubling)
    return -(-length // step) * step
