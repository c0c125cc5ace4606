"""Puts the memory budget on a model's blocks, and says what it did."""

import numbers
import warnings
from collections import Counter
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from safeq.blocks import Installation, StandIn, stacks_of
from safeq.memory import account
from safeq.memory.account import Account, Step
from safeq.memory.history import Stage, stage_of, tensors_in
from safeq.memory.keeping import Stash, keeping
from safeq.memory.meters import Unmetered
from safeq.private import NO_BUDGET, obstacle
from safeq.private.accelerate import HOOK
from safeq.private.torch import is_sharded

_OFF = "gradient checkpointing is off, so every block keeps its activations whether they fit or not"


def check_share(share: object) -> None:
    """Raise unless `share` is what `patch` takes for `memory`."""
    wanted = "a share of the device's memory, above 0 and at most 1, such as 0.9"
    if isinstance(share, bool) or not isinstance(share, numbers.Real):
        raise TypeError(f"memory is {share!r}, but must be a number: {wanted}.")
    if not 0 < float(share) <= 1:
        raise ValueError(f"memory is {share!r}, but must be {wanted}.")


class Tally:
    """Counts for the report. A block counts when the backward pass reaches it."""

    def __init__(self) -> None:
        self.steps = self.calls = self.kept = 0
        self.last_calls = self.last_kept = 0
        self.refused: Counter[str] = Counter()
        self.warned = self.in_backward = False

    def add(self, kept: bool) -> None:
        if not self.in_backward:
            self.steps, self.last_calls, self.last_kept = self.steps + 1, 0, 0
            self.in_backward = True
        self.calls, self.last_calls = self.calls + 1, self.last_calls + 1
        self.kept, self.last_kept = self.kept + kept, self.last_kept + kept

    def describe(self) -> list[str]:
        lines = [f"recomputed {n:,} times: {reason}" for reason, n in self.refused.most_common()]
        if self.steps:
            last = f"kept {self.last_kept} of {self.last_calls} blocks in the last step"
            lines.insert(0, f"{last}, and {self.kept:,} of {self.calls:,} in all")
        return lines


class Budget(Installation):
    """A model's share of memory, and the record of how its blocks ran."""

    ATTRIBUTE = "_safeq_memory"

    def __init__(self, model: nn.Module, share: float) -> None:
        self.share = share
        stacks = stacks_of(model)
        self.checkpoints = []
        for blocks in stacks.values():
            parts: list[BudgetedCheckpoint] = []
            parts += (BudgetedCheckpoint(block, self, parts, i) for i, block in enumerate(blocks))
            self.checkpoints += parts
        self._with_heads: list[Any] = [
            m for m in model.modules() if hasattr(type(m), "get_output_embeddings")
        ]
        self._install([model], list(stacks))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model measures and counts for itself."""
        return {k: v for k, v in vars(self).items() if k not in ("tally", "accounts")}

    @cached_property
    def tally(self) -> Tally:
        return Tally()

    @cached_property
    def accounts(self) -> dict[torch.device, Account]:
        return {}

    def describe(self) -> list[str]:
        """How many blocks kept their activations, and why others could not."""
        if not self._hosts:
            return ["memory: removed"]
        return [f"memory: {line}" for line in self.tally.describe() or [self._outlook()]]

    def _outlook(self) -> str:
        count = sum(bool(part.block.gradient_checkpointing) for part in self.checkpoints)
        if not self.checkpoints:
            return "the model has no blocks that transformers can checkpoint"
        if reason := obstacle(NO_BUDGET):
            return f"every block will be recomputed: {reason}"
        if not count:
            return _OFF
        return f"of {count} checkpointed blocks, those that fit in {self.share:.0%} will be kept"

    def begin_pass(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if torch.compiler.is_compiling() or not self._hosts:
            return
        self.announce(module, args, kwargs)
        if not (module.training and torch.is_grad_enabled()):
            return
        for part in self.checkpoints:
            part.attach()
        for model in self._with_heads:  # peft and `resize_token_embeddings` replace a head
            head = model.get_output_embeddings()
            if (
                isinstance(head, nn.Module)
                and self.announce not in head._forward_pre_hooks.values()
            ):
                head.register_forward_pre_hook(self.announce, with_kwargs=True)
        if not (self.tally.warned or any(p.block.gradient_checkpointing for p in self.checkpoints)):
            self.tally.warned = True
            fix = "Call model.gradient_checkpointing_enable(), or set the Trainer's flag."
            warnings.warn(f"memory={self.share} does nothing: {_OFF}. {fix}", stacklevel=2)

    def announce(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A later pass, or a head that sees more tokens, may need what earlier blocks have kept."""
        if not torch.compiler.is_compiling():
            for step in account.open_steps():
                step.enter(stage_of(type(module).__name__, args, kwargs))

    def account_for(self, device: torch.device) -> Account:
        if device not in self.accounts:
            self.accounts[device] = account.of(device)
        return self.accounts[device]

    def trained_size(self, block: nn.Module) -> int:
        """Changes with what is trained. One block stands for all, which take too long to walk."""
        others = {part.block for part in self.checkpoints} - {block}
        size, modules = 0, [self._hosts[0]]
        for module in modules:
            modules += (child for child in module.children() if child not in others)
            size += sum(p.numel() for p in module.parameters(recurse=False) if p.requires_grad)
        return size

    def remove(self) -> None:
        super().remove()
        self._with_heads = []
        self.accounts.clear()


class BudgetedCheckpoint(StandIn):
    """Checkpoints its block as before, and holds on to the activations while there is room."""

    DEPTH = 0

    def __init__(
        self, block: nn.Module, budget: Budget, stack: list["BudgetedCheckpoint"], index: int
    ) -> None:
        super().__init__(block)
        self.budget, self.stack, self.index = budget, stack, index
        self.token = object()  # names it in a history, which must not keep the model alive

    def __call__(self, call: Any, *args: Any, **options: Any) -> Any:
        budget = self.budget
        if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and budget.checkpoints):
            return self.original(call, *args, **options)
        try:
            if reason := obstacle(NO_BUDGET) or self.unusual(call, options):
                raise Unmetered(reason)
            step = self._step(call, args, _device_to_keep_on(self.block, args))
        except Unmetered as reason:
            budget.tally.refused[str(reason)] += 1
            return self.original(call, *args, **options)

        budget.tally.in_backward = False
        stash = step.before_block()

        def eagerly() -> Any:
            function = keeping(self.block, call, stash) if stash.kept else call
            return self.users_function(function, *args, **options)

        replay = getattr(self.original, "replay", None)
        output = replay(call, args, eagerly, stash) if replay else eagerly()
        step.after_block(stash)
        if stash.refusal:
            budget.tally.refused[stash.refusal] += 1
        for tensor in [t for t in tensors_in(output) if t.requires_grad][:1]:
            tensor.register_hook(partial(_reached, step, stash, budget.tally))
        return output

    def _step(self, call: Any, args: tuple[Any, ...], device: torch.device) -> Step:
        own = self.budget.account_for(device)
        place = self.stack[0].token, self.index, next(tensors_in(args)).shape
        if not own.continues(*place):
            later = self.stack[self.index :]
            count = sum(p.device == device for p in later if p.block.gradient_checkpointing)
            own.begin_pass(self._stage(call, args, device.type), self.budget.share, count)
        return own.at(*place)

    def _stage(self, call: Any, args: tuple[Any, ...], kind: str) -> Stage:
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        identity = self.stack[0].token, self.budget.trained_size(self.block), autocast
        return stage_of(identity, args, call.keywords)

    @property
    def device(self) -> torch.device:
        return next(self.block.parameters(), Tensor()).device


def _reached(step: Step, stash: Stash, tally: Tally, gradient: Tensor) -> None:
    step.before_backward(stash)
    tally.add(stash.kept)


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


Budget.__module__ = BudgetedCheckpoint.__module__ = "safeq.memory"  # what pickles name


def install(model: nn.Module, share: float) -> Budget:
    """Keep the activations that fit in `share` of the memory from now on. Idempotent."""
    found = Budget.found_in(model)
    if len(found) == 1:
        found[0].share = share
        return found[0]
    remove(model)
    return Budget(model, share)


def remove(model: nn.Module) -> None:
    """Recompute every checkpointed block again. Harmless when nothing is installed."""
    Budget.remove_from(model)
