"""One module's graphs: a bounded store, keyed by everything that they bake in."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch import nn

from safeq.graphs.ledger import Ledger, NotReplayable
from safeq.graphs.trial import Restless
from safeq.graphs.watch import Watch

Entry = TypeVar("Entry")

CAPACITY = 32
# A capture costs about three eager calls, so a full library that admits a newcomer this rarely
# cannot thrash.
PATIENCE = 32


class Library(Generic[Entry]):
    """The least recently used entry leaves first. A refusal is remembered like a graph."""

    def __init__(self, module: nn.Module, ledger: Ledger) -> None:
        self._entries: OrderedDict[Hashable, Entry | str] = OrderedDict()
        self.clear = self._entries.clear
        # Keys hold the quantized weights, which must not outlive their layers' use of them.
        self.watch = Watch(module, on_new_weights=self.clear)
        self._ledger = ledger
        self._calls_since_capture = 0
        self._has_captured = False
        self._is_restless = False

    def __len__(self) -> int:
        return len(self._entries)

    def fetch(self, key: Hashable, capture: Callable[[bool], Entry]) -> Entry:
        """`capture` is told whether to guard against host access: only until it has succeeded."""
        if self._is_restless:
            raise Restless
        self._calls_since_capture += 1
        entry = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = self._admit(capture)
        else:
            self._entries.move_to_end(key)
        if isinstance(entry, str):
            raise NotReplayable(entry)
        return entry

    def _admit(self, capture: Callable[[bool], Entry]) -> Entry | str:
        if len(self._entries) >= CAPACITY:
            if self._calls_since_capture < PATIENCE:
                raise NotReplayable(f"more than {CAPACITY} shapes and model states are in use")
            self._entries.popitem(last=False)
        self._calls_since_capture = 0
        try:
            try:
                entry = capture(not self._has_captured)
            except torch.OutOfMemoryError:  # in a capture the allocator cannot give up its cache
                torch.cuda.empty_cache()
                entry = capture(False)
        except NotReplayable as reason:
            self._is_restless = isinstance(reason, Restless)
            return str(reason)
        except Exception as error:  # if it is the user's own, the eager call raises it again
            first_line = str(error).partition("\n")[0]
            return f"capture failed with {type(error).__name__}: {first_line}"
        self._has_captured = True
        self._ledger.captured += 1
        return entry
