"""Decides, block by block, what stays in one device's memory.

The meter is read after each block, before each block's backward pass, and before each later
pass or head. At each reading, the oldest activations are dropped until there is room for the
most that memory can rise before the next one. Whatever stays in memory, such as gradients or
an optimizer's state, thus counts from the moment that it exists.
"""

import math
import weakref
from collections import deque
from collections.abc import Hashable

import torch

from safeq.memory import meters
from safeq.memory.history import History, Stage
from safeq.memory.keeping import Stash
from safeq.private.torch import after_backward

MOST_STAGES = 64  # a step with more, such as one that generates text halfway, keeps nothing
MARGIN = 1.1  # on the reserve: allocators round, and experts' loads vary
_AMPLE = 2  # times what could have been used since the last reading

# Models on one device share its memory, and may share a step. Their budgets own the accounts.
_accounts: weakref.WeakValueDictionary[torch.device, "Account"] = weakref.WeakValueDictionary()


def of(device: torch.device) -> "Account":
    if (account := _accounts.get(device)) is None:
        account = _accounts[device] = Account(meters.meter_for(device))
    return account


def open_steps() -> list["Step"]:
    return [a.step for a in list(_accounts.values()) if a.step and a.step.is_open()]


class Account:
    """A device's meter, its history, and the step under way."""

    def __init__(self, meter: meters.Meter) -> None:
        self.meter, self.history = meter, History()
        self.step: Step | None = None
        self._latest: tuple[Hashable, float] = (None, math.inf)

    def continues(self, stack: Hashable, index: int, shape: torch.Size) -> bool:
        """Whether this block belongs to the same pass as the last one."""
        if self.step is None or self.step.closed or self.step.in_backward:
            return False
        return (stack, shape) == self._latest[0] and index > self._latest[1]

    def begin_pass(self, stage: Stage, share: float, blocks: int) -> None:
        if self.step is None or self.step.in_backward or not self.step.is_open():
            if self.step is not None:  # it had no backward pass, or one that raised
                self.step.close()
            self.step = Step(self, share)
        self.step.begin_pass(stage, blocks)

    def at(self, stack: Hashable, index: int, shape: torch.Size) -> "Step":
        assert self.step is not None
        self._latest = (stack, shape), index
        return self.step


class Step:
    """The forward passes that wait for one backward pass, and that pass."""

    def __init__(self, account: Account, share: float) -> None:
        self.closed = self.in_backward = False
        self._account, self._share = weakref.ref(account), share
        self._meter, self._history = account.meter, account.history
        self._stages: list[Stage] = []
        self._stashes: list[weakref.ref[Stash]] = []  # autograd's graph owns them
        self._kept: deque[weakref.ref[Stash]] = deque()
        self._reading: meters.Reading | None = None
        self._reserve = math.inf
        self._least_rise = self._most_rise = 0.0
        self._blocks_left = self._block_size = self._unread = 0
        self._released = False

    def is_open(self) -> bool:
        return not self.closed and any(stash() is not None for stash in reversed(self._stashes))

    def begin_pass(self, stage: Stage, blocks: int) -> None:
        self._blocks_left, self._block_size = blocks, 0
        self.enter(stage)

    def enter(self, stage: Stage) -> None:
        stages = self._stages
        if stages and stages[-1].kind == stage.kind:
            stages[-1] = stages[-1].joined(stage)
        elif len(stages) <= MOST_STAGES:
            stages.append(stage)
        self._reserve = MARGIN * self._history.reserve(stages)
        if self._released:
            self._read()
        elif self._history.knows(stages):  # this part goes unmeasured, should the rest be new
            self._most_rise = max(self._most_rise, self._reserve / MARGIN)
            self._read()
        else:  # memory that is freed but still held would hide what this step needs
            self._release()
        self._make_room(self._reserve)

    def before_block(self) -> Stash:
        """The first block shows how large one is. After it, the last ones that fit are kept."""
        need = self._reserve + self._block_size * self._blocks_left
        if not self._released and self._room() < need < math.inf:
            self._release()
        self._blocks_left = max(self._blocks_left - 1, 1)
        stash = Stash(kept=self._room() >= need)
        self._stashes.append(weakref.ref(stash))
        if stash.kept:
            self._kept.append(weakref.ref(stash))
        return stash

    def after_block(self, stash: Stash) -> None:
        if not (self._block_size and self._is_far_from_full()):
            self._block_size = max(self._block_size, self._read())
        stash.size = self._block_size
        self._make_room(self._reserve)

    def before_backward(self, stash: Stash) -> None:
        if self.closed:  # a graph that was left over, which the step under way knows nothing of
            if (account := self._account()) and account.step:
                account.step.close()
            return
        if not (self.in_backward and self._is_far_from_full()):
            self._read()
        if not self.in_backward:
            self.in_backward = True
            after_backward(self._finish)
        stash.reached = True
        # A recomputation needs the activations again, which a step that kept them did not show.
        self._make_room(self._reserve + stash.size * (not stash.kept))

    def close(self) -> None:
        """Nothing stays kept beyond a backward pass: the optimizer may need the memory."""
        self.closed = True
        while self._drop_oldest():
            pass

    def _finish(self) -> None:
        stashes = [stash for reference in self._stashes if (stash := reference())]
        whole = all(stash.reached for stash in stashes) and len(self._stages) <= MOST_STAGES
        if whole and not self.closed:
            self._read()
            self._history.raise_to(self._stages, self._least_rise)
            if self._released:
                self._history.add(self._stages, self._most_rise)
        self.close()

    def _is_far_from_full(self) -> bool:
        """Then a reading is left out, which on a CPU takes as long as a small layer."""
        if self._released or self._room() <= _AMPLE * self._reserve * (self._unread + 2):
            return False
        self._unread += 1
        return True

    def _read(self) -> int:
        """Learn from the time since the last reading, and return how much more is in use."""
        before, now = self._reading, self._meter.read(self._share)
        self._reading, unread, self._unread = now, self._unread, 0
        if now.excess and self._kept:
            self._meter.release()
        if before is None or unread:
            return 0
        least, most = now.rise_since(before)
        self._least_rise, self._most_rise = max(self._least_rise, least), max(self._most_rise, most)
        return now.used - before.used

    def _room(self) -> float:
        assert self._reading is not None
        return self._reading.room

    def _release(self) -> None:
        self._released = True
        self._meter.release()
        self._read()

    def _make_room(self, need: float) -> None:
        if self._kept and self._room() < need < math.inf:
            self._release()
        while self._room() < need and self._drop_oldest():
            self._release()

    def _drop_oldest(self) -> bool:
        while self._kept:
            if (stash := self._kept.popleft()()) is not None:
                stash.drop()
                return True
        return False
