"""The seam to the blocks that transformers can checkpoint, for graphs and the memory budget."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import torch.utils.checkpoint
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from safeq.private.torch import call_hook_tables
from safeq.private.transformers import CHECKPOINT_FUNCTION

_ORDINARY_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check", "early_stop"}
# Trainers that wrap torch's checkpoint, only to choose its kind or to pass over frozen blocks.
_WRAPPERS = ("llamafactory.model.model_utils.checkpointing", "swift.trainers.mixin")


def _unwrapped(function: Any) -> Any:
    while getattr(function, "__globals__", {}).get("__name__") in _WRAPPERS:
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    return function


checkpoint = _unwrapped(torch.utils.checkpoint.checkpoint)  # one of them replaces it for everybody


def stacks_of(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """The checkpointable blocks, under the module whose forward pass calls them."""
    stacks: dict[nn.Module, list[nn.Module]] = {}
    for stack, block in _blocks(model, model):
        stacks.setdefault(stack, []).append(block)
    return stacks


def _blocks(module: nn.Module, stack: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    for child in module.children():
        if isinstance(child, GradientCheckpointingLayer):
            yield stack, child
        else:
            yield from _blocks(child, stack if isinstance(child, nn.ModuleList) else child)


class StandIn:
    """Takes the place of a block's checkpoint function, which becomes its `original`.

    Several form a chain, in the order of their `DEPTH`, that ends in the user's function.
    """

    DEPTH: ClassVar[int]

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.original: Callable[..., Any] = checkpoint

    def __call__(self, call: Any, *args: Any, **options: Any) -> Any:
        raise NotImplementedError

    def attach(self) -> None:
        """Take the place again after `gradient_checkpointing_enable`, which Trainer calls."""
        table, key = self._place()
        if table.get(key, self) is not self:
            self.original, table[key] = table[key], self

    def detach(self) -> None:
        table, key = self._place()
        if table.get(key) is self:
            table[key] = self.original

    def _place(self) -> tuple[dict[str, Any], str]:
        table, key = vars(self.block), CHECKPOINT_FUNCTION
        while isinstance(outer := table.get(key), StandIn) and outer.DEPTH < self.DEPTH:
            table, key = vars(outer), "original"
        return table, key

    @property
    def users_function(self) -> Callable[..., Any]:
        inner = self.original
        return inner.users_function if isinstance(inner, StandIn) else inner

    @property
    def keywords(self) -> dict[str, Any]:
        """The options that checkpointing was enabled with, as a `partial` shows them."""
        return getattr(_unwrapped(self.users_function), "keywords", {})

    def unusual(self, call: Any, options: dict[str, Any]) -> str | None:
        """Why this call is not torch's plain checkpoint of the whole block, if it is not."""
        chosen = _unwrapped(self.users_function)
        function = _unwrapped(getattr(chosen, "func", chosen))
        if function is not checkpoint or not {*self.keywords, *options} <= _ORDINARY_OPTIONS:
            return "checkpointing is selective, offloaded or a custom function"
        # transformers binds the block to `__call__`, or later passes it first to `forward`.
        if not isinstance(call, functools.partial) or self.block is not (
            call.args[0] if call.args else getattr(call.func, "__self__", None)
        ):
            return "the block is a DataParallel replica, or checkpoints only a part"
        return None


class Installation:
    """An option's stand-ins on one model. `begin_pass` runs before each pass through a stack."""

    ATTRIBUTE: ClassVar[str]  # under which its hosts hold it
    checkpoints: Sequence[Any] = ()
    _hosts: Sequence[nn.Module] = ()  # the model first; none once it is removed

    def _install(self, hosts: list[nn.Module], stacks: Sequence[nn.Module]) -> None:
        # peft calls a bare stack's `forward` directly, past its hooks, but not its embedding's.
        embeddings = [m for s in stacks for m in s.children() if isinstance(m, nn.Embedding)]
        for module in (*stacks, *embeddings):
            module.register_forward_pre_hook(self.begin_pass, with_kwargs=True)
        self._hosts = [*hosts, *stacks]
        for host in self._hosts:
            vars(host)[self.ATTRIBUTE] = self
        for part in self.checkpoints:
            part.attach()

    def begin_pass(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a part, as peft makes for `modules_to_save`, must not copy the whole model."""
        twin = memo[id(self)] = object.__new__(type(self))
        if any(id(host) in memo for host in self._hosts):
            state: Any = self.__getstate__()
            vars(twin).update(copy.deepcopy(state, memo))
        return twin

    @classmethod
    def found_in(cls, model: nn.Module) -> list[Self]:
        held = (vars(module).get(cls.ATTRIBUTE) for module in model.modules())
        return [found for found in dict.fromkeys(held) if found is not None]

    @classmethod
    def remove_from(cls, model: nn.Module) -> None:
        for found in cls.found_in(model):
            found.remove()

    def remove(self) -> None:
        for part in self.checkpoints:
            part.detach()
        for host in self._hosts:
            vars(host).pop(self.ATTRIBUTE, None)
        for module in self._hosts[0].modules() if self._hosts else ():
            self._unhook(module)
        self.checkpoints = self._hosts = ()  # a report may outlive the model

    def _unhook(self, module: nn.Module) -> None:
        """By class, not by handle: a copied part has hooks too."""
        hooks = module._forward_pre_hooks.items()
        for key in [k for k, hook in hooks if type(getattr(hook, "__self__", None)) is type(self)]:
            for table in call_hook_tables(module).values():
                if isinstance(table, dict):
                    table.pop(key, None)
