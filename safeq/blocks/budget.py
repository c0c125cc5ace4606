"""Selective activation checkpointing: decides, block by block, what stays in a device's memory.

The meter is read after each block, before each block's backward pass, and before each later
pass or head. At each reading, the oldest activations are dropped until there is room for the
most that memory can rise before the next one. Whatever stays in memory, such as gradients or
an optimizer's state, thus counts from the moment that it exists.
"""

import math
import warnings
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from safeq.backends import memory
from safeq.backends.memory import Unmetered
from safeq.blocks.activations import SavedActivations
from safeq.blocks.history import History, Stage, stage_of, tensors_in
from safeq.fuse import formula
from safeq.fuse.loss import is_deferring
from safeq.private.accelerate import HOOK
from safeq.private.torch import after_backward, is_sharded

MOST_STAGES = 64  # a step with more, such as one that generates text halfway, keeps nothing
MARGIN = 1.1  # on the reserve: allocators round, and experts' loads vary
_AMPLE = 2  # times what could have been used since the last reading
CHECKPOINTING_OFF = (
    "gradient checkpointing is off, so every block keeps its activations whether they fit or not"
)

# Models on one device share its memory, and may share a step. Their budgets own the accounts.
_accounts: weakref.WeakValueDictionary[torch.device, "Account"] = weakref.WeakValueDictionary()


class Budget:
    """One model's share of memory."""

    def __init__(self) -> None:
        self._accounts: dict[torch.device, Account] = {}
        # They name the stacks in a history, which must not keep the model alive.
        self._tokens: defaultdict[nn.Module, object] = defaultdict(object)
        self._warned = False

    def configure(self, share: float, model: nn.Module, blocks: list[nn.Module]) -> None:
        self._share, self._model, self._blocks = share, model, set(blocks)

    def step_for(
        self, stack: list[nn.Module], index: int, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> "TrainingStep":
        """The step that this call of a block belongs to. Raises `Unmetered` if it cannot keep."""
        block, token = stack[index], self._tokens[stack[0]]
        device = _device_to_keep_on(block, args)
        if (account := _accounts.get(device)) is None:
            account = _accounts[device] = Account(memory.meter_for(device))
        self._accounts[device] = account
        place = token, index, next(tensors_in(args)).shape
        if not account.continues(*place):
            later = [each for each in stack[index:] if each.gradient_checkpointing]
            count = sum(next(each.parameters(), Tensor()).device == device for each in later)
            kind = device.type
            autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            stage = stage_of((token, self._trained_size(block), autocast), args, keywords)
            account.begin_pass(stage, self._share, count)
        return account.at(*place)

    def warn_that_checkpointing_is_off(self) -> None:
        if not self._warned:
            self._warned = True
            fix = "Call model.gradient_checkpointing_enable(), or set the Trainer's flag."
            message = f"memory={self._share} does nothing: {CHECKPOINTING_OFF}. {fix}"
            warnings.warn(message, stacklevel=2)

    def _trained_size(self, block: nn.Module) -> int:
        """Changes with what is trained. One block stands for all, which take too long to walk."""
        others = self._blocks - {block}
        size, modules = 0, [self._model]
        for module in modules:
            modules += (child for child in module.children() if child not in others)
            size += sum(p.numel() for p in module.parameters(recurse=False) if p.requires_grad)
        return size


def announce(module: nn.Module, args: Any, kwargs: Any = None) -> None:
    """A later pass, or a head that sees more tokens, may need what earlier blocks have kept."""
    # What a head took that left its logits for later says nothing about one that computes them.
    _enter(stage_of((type(module).__name__, is_deferring()), args, kwargs or {}))


def _enter(stage: Stage) -> None:
    for account in list(_accounts.values()):
        if account.step and account.step.is_open():
            account.step.enter(stage)


# A loss's chunks grow with the number of labels, and deferred logits may be read at any time.
formula.observers.append(lambda what, sizes: _enter(Stage(what, sizes, sizes)))


def _device_to_keep_on(block: nn.Module, args: tuple[Any, ...]) -> torch.device:
    first = next(block.parameters(), None)
    # Ranks decide for themselves, so a recomputation must not need the others.
    if is_sharded(block) or hasattr(first, "ds_id") or hasattr(first, "device_mesh"):
        raise Unmetered("the block is sharded over several processes")
    if first is None or first.is_meta or getattr(vars(block).get(HOOK), "offload", False):
        raise Unmetered("the block's weights are offloaded")
    if next(tensors_in(args), None) is None:
        raise Unmetered("the block takes no tensor by position")
    return first.device


class RecomputeCounts:
    """A block counts when the backward pass reaches it."""

    def __init__(self) -> None:
        self.calls = self.kept = self.last_calls = self.last_kept = 0
        self.refused: Counter[str] = Counter()  # by reason
        self._in_backward = False

    def follow(self, step: "TrainingStep", saved: SavedActivations, output: Any) -> None:
        """Have the backward pass tell the step, and these counts, when it reaches this call."""
        self._in_backward = False
        if saved.refusal:
            self.refused[saved.refusal] += 1
        for tensor in [t for t in tensors_in(output) if t.requires_grad][:1]:
            tensor.register_hook(lambda _: self._reached(step, saved))

    def _reached(self, step: "TrainingStep", saved: SavedActivations) -> None:
        step.before_backward(saved)
        kept = saved.kept
        if not self._in_backward:
            self._in_backward, self.last_calls, self.last_kept = True, 0, 0
        self.calls, self.last_calls = self.calls + 1, self.last_calls + 1
        self.kept, self.last_kept = self.kept + kept, self.last_kept + kept


class Account:
    """A device's meter, its history, and the step under way."""

    def __init__(self, meter: memory.Meter) -> None:
        self.meter, self.history = meter, History()
        self.step: TrainingStep | None = None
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
            self.step = TrainingStep(self, share)
        self.step.begin_pass(stage, blocks)

    def at(self, stack: Hashable, index: int, shape: torch.Size) -> "TrainingStep":
        assert self.step is not None
        self._latest = (stack, shape), index
        return self.step


class TrainingStep:
    """The forward passes that wait for one backward pass, and that pass."""

    def __init__(self, account: Account, share: float) -> None:
        self.closed = self.in_backward = False
        self._account, self._share = weakref.ref(account), share
        self._meter, self._history = account.meter, account.history
        self._stages: list[Stage] = []
        self._calls: list[weakref.ref[SavedActivations]] = []  # autograd's graph owns them
        self._kept: deque[weakref.ref[SavedActivations]] = deque()
        self._reading: memory.Reading | None = None
        self._reserve = math.inf
        self._least_rise = self._most_rise = 0.0
        self._blocks_left = self._block_size = self._unread = 0
        self._released = False

    def is_open(self) -> bool:
        return not self.closed and any(saved() is not None for saved in reversed(self._calls))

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

    def before_block(self) -> SavedActivations:
        """The first block shows how large one is. After it, the last ones that fit are kept."""
        need = self._reserve + self._block_size * self._blocks_left
        if not self._released and self._room() < need < math.inf:
            self._release()
        self._blocks_left = max(self._blocks_left - 1, 1)
        saved = SavedActivations(kept=self._room() >= need)
        self._calls.append(weakref.ref(saved))
        if saved.kept:
            self._kept.append(weakref.ref(saved))
        return saved

    def after_block(self, saved: SavedActivations) -> None:
        if not (self._block_size and self._is_far_from_full()):
            self._block_size = max(self._block_size, self._read())
        saved.size = self._block_size
        self._make_room(self._reserve)

    def before_backward(self, saved: SavedActivations) -> None:
        if self.closed:  # a graph that was left over, which the step under way knows nothing of
            if (account := self._account()) and account.step:
                account.step.close()
            return
        if not (self.in_backward and self._is_far_from_full()):
            self._read()
        if not self.in_backward:
            self.in_backward = True
            after_backward(self._finish)
        saved.reached = True
        # A recomputation needs the activations again, which a step that kept them did not show.
        self._make_room(self._reserve + saved.size * (not saved.kept))

    def close(self) -> None:
        """Nothing stays kept beyond a backward pass: the optimizer may need the memory."""
        self.closed = True
        while self._drop_oldest():
            pass

    def _finish(self) -> None:
        calls = [saved for reference in self._calls if (saved := reference())]
        whole = all(saved.reached for saved in calls) and len(self._stages) <= MOST_STAGES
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
            torch.cuda.empty_cache()  # torch does so when it needs memory, but not when NCCL does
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
            if (saved := self._kept.popleft()()) is not None:
                saved.drop()
                return True
        return False
