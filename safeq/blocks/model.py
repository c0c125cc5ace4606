"""The wrappers of a stack and of a whole model: installing, removing and copying them.

A copy or a pickle holds no wrapper. Wherever the model had one, it has a `SavedOptions`, and the
first of those to be used installs new wrappers.
"""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle
from transformers import GenerationMixin
from transformers.modeling_layers import GradientCheckpointingLayer

from safeq.blocks.block import BlockWrapper, Features, call_directly, checkpoint
from safeq.blocks.budget import Budget, announce
from safeq.blocks.methods import Replacement
from safeq.dedup import Dedup
from safeq.fuse.loss import ChunkedLoss
from safeq.fuse.operations import FusedOperations
from safeq.fuse.trl_head import TrlHead
from safeq.graphs.auto import Pass, Room
from safeq.graphs.decode import Generation, is_decoding, longest_text
from safeq.graphs.training import TrainingGraphs
from safeq.nn.hooks import FORWARD_SLOTS, Attached
from safeq.nn.optimization import Method, Optimization
from safeq.options import Options
from safeq.private.torch import call_hook_tables
from safeq.private.transformers import CHECKPOINT_FUNCTION

_ATTRIBUTE, _REPLICATE = "_safeq_wrapper", "_replicate_for_data_parallel"
_WHEN_UNNAMED: dict[str, Any] = {"dedup": False, "fuse": False, "graphs": False}  # in a pickle
_RESTORING = threading.RLock()  # DataParallel's threads share their hooks


class Placed(Replacement):
    """A `module`'s attribute of that `name`, or without one its pre-hook."""

    def origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        """The modules that were patched, outermost first, and their options."""
        raise NotImplementedError

    def _saved_origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        """A pickle of a block or a norm must not hold the whole model."""
        hosts, options = self.origin()
        return hosts if self.name is None or self.module in hosts else [], options

    def __reduce__(self) -> tuple[Any, ...]:
        hosts, options = self._saved_origin()
        model = hosts[0] if hosts else None
        return SavedOptions, (model, options, self.module, self.name, self.previous)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavedOptions":
        """A copy of a part, as peft makes for `modules_to_save`, must not copy the whole model."""
        hosts, options = self._saved_origin()
        copied = (host for host in hosts if id(host) in memo)
        model = next((h for h in copied if self.module is None or self.module in h.modules()), None)
        fields = model, options, self.module, self.name, self.previous
        return SavedOptions(*copy.deepcopy(fields, memo))


class SavedOptions(Placed):
    """What a copy or a pickle has in place of a wrapper or a hook. Stored pickles call this."""

    def __init__(
        self, model: nn.Module | None, options: dict[str, Any], module: Any, name: str | None,
        previous: Any,
    ) -> None:  # fmt: skip
        self._model, self._options = model, options
        self.module, self.name, self.previous = module, name, previous

    def origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        return [] if self._model is None else [self._model], self._options

    def restore(self) -> None:
        """Install new wrappers, unless that has been done, or the options have been removed."""
        hosts, options = self.origin()
        with _RESTORING:
            if hosts and any(isinstance(each, SavedOptions) for each in vars(hosts[0]).values()):
                install(hosts[0], Options(**_WHEN_UNNAMED | options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_idle = is_compiling() or not self.origin()[0]
        if self.name is not None:
            if not is_idle and vars(self.module).get(self.name) is self:
                self.restore()
                if vars(self.module).get(self.name) is not self:
                    return getattr(self.module, self.name)(*args, **kwargs)
            return self.call_stock(*args, **kwargs)
        if not is_idle and self in (hooks := args[0]._forward_pre_hooks).values():
            self.restore()
            # torch has already listed the hooks that it runs in this call.
            for hook in [hook for hook in hooks.values() if isinstance(hook, Hook)]:
                hook(*args)
        return None


class Hook(Placed):
    """Calls `function`. As a method, it passes on the one that it replaced, as first argument."""

    # `functools.wraps` copies a `__dict__` to the wrapper.
    __slots__ = ("function", "module", "name", "owner", "previous")

    def __init__(
        self, owner: "ModelWrapper", module: nn.Module, function: Callable[..., Any],
        name: str | None = None,
    ) -> None:  # fmt: skip
        self.owner, self.module, self.function, self.name = owner, module, function, name
        self.previous = None

    def origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        return self.owner.origin()

    def attach(self) -> None:
        attributes, hooks = vars(self.module), self.module._forward_pre_hooks
        if self.name is None:
            # Hooks that came in a pickle have ids that this process may not have reached.
            RemovableHandle.next_id = max([RemovableHandle.next_id, *(key + 1 for key in hooks)])
            self.module.register_forward_pre_hook(self, with_kwargs=True)
        elif attributes.get(self.name) is not self:
            self.previous, attributes[self.name] = attributes.get(self.name), self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Others may have wrapped it, and so go on calling it after its removal.
        is_idle = is_compiling() or not self.owner.hosts
        if self.name is None:
            return None if is_idle else self.function(*args)
        if is_idle:
            return self.call_stock(*args, **kwargs)
        stock = self.previous
        if stock is None:  # `stock()`, without the call
            stock = getattr(type(self.module), self.name).__get__(self.module)
        return self.function(stock, *args, **kwargs)


class HookForOneCall(Hook):
    """So that generation and compilers do not find it, and graphs see the block as they will."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A call without gradients, such as the check of `dedup`, is not the one that it waits for.
        is_due = torch.is_grad_enabled() and not is_compiling()
        if is_due and vars(self.module).get("forward") is self:
            _set(self.module, "forward", self.previous)
        return super().__call__(*args, **kwargs)


class StackWrapper:
    """For a module whose forward pass calls blocks. `begin_pass` runs before each such pass."""

    def __init__(self, owner: "ModelWrapper", stack: nn.Module, blocks: list[nn.Module]) -> None:
        self.owner, self.stack = owner, stack
        self.blocks = [BlockWrapper(blocks, index, owner.features) for index in range(len(blocks))]
        self._forwards = [HookForOneCall(owner, b.block, b.forward, "forward") for b in self.blocks]
        if owner.features.graphs or owner.features.budget:
            # peft calls a bare stack's `forward` directly, past its hooks, but not its embedding's.
            for module in (stack, *_embeddings(stack)):
                Hook(owner, module, self.begin_pass).attach()
        if owner.features.graphs:
            Hook(owner, stack, self.move, "_apply").attach()
        if owner.options.graphs is True or owner.features.budget:  # else when a pass needs them
            for block in self.blocks:
                block.attach()

    def begin_pass(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        owner, budget, graphs = self.owner, self.owner.features.budget, self.owner.features.graphs
        if budget:
            announce(module, args, kwargs)
        if is_decoding():
            return
        trains = module.training and torch.is_grad_enabled()
        if graphs:
            graphs.is_idle = graphs.is_auto and not owner.is_on_gpu()
        if not budget and (graphs is None or graphs.is_idle):
            return
        uncheckpointed = 0
        if trains:
            for wrapper in owner.blocks:
                wrapper.attach()
            uncheckpointed = sum(not each.block.gradient_checkpointing for each in owner.blocks)
        if budget and trains:
            owner.hook_heads()
            if uncheckpointed == len(owner.blocks):
                budget.warn_that_checkpointing_is_off()
        if graphs is None or graphs.is_idle:
            return
        owner.make_room(
            self._pass(module, [*args, *(kwargs or {}).values()], trains, uncheckpointed)
        )
        if trains:
            graphs.begin_pass()
            if module is self.stack or module in self.stack.children():  # not DataParallel's
                for hook in self._forwards:
                    if not hook.module.gradient_checkpointing:
                        hook.attach()

    def _pass(self, module: nn.Module, inputs: list[Any], trains: bool, kept: int) -> Pass:
        tables = [module] if isinstance(module, nn.Embedding) else _embeddings(module)
        # Ids and masks are (batch, length), and embeddings have their width after that.
        shapes = [each.shape for each in inputs if isinstance(each, torch.Tensor) and each.ndim > 1]
        batch, length, *rest = shapes[0] if shapes else (0, 0)
        widths = [table.embedding_dim for table in tables]
        # peft may have wrapped the embedding.
        sizes = getattr(vars(self.stack).get("config"), "__dict__", {})
        return Pass(
            tokens=batch * length,
            width=max([*widths, sizes.get("hidden_size") or math.prod(rest)]),
            blocks=len(self.owner.blocks),
            vocabulary=max([*(t.num_embeddings for t in tables), sizes.get("vocab_size") or 0]),
            uncheckpointed=kept,
            trains=trains,
            longest=batch * longest_text(),
        )

    def move(self, stock: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> nn.Module:
        """In place of `_apply`, so that `model.cpu()` leaves nothing on the GPU."""
        before = [parameter.data_ptr() for parameter in self.stack.parameters()]
        moved = stock(*args, **kwargs)
        if before != [parameter.data_ptr() for parameter in self.stack.parameters()]:
            self.owner.free_graphs()
        return moved


class ModelWrapper(Placed):
    """A model's stacks, and what they share. Making one installs it."""

    def __init__(self, model: nn.Module, options: Options, old: "ModelWrapper | None") -> None:
        """It takes from the `old` one the graphs, measurements and counts that stay in use."""
        stacks = stacks_of(model)
        blocks = [block for blocks in stacks.values() for block in blocks]
        generators = [m for m in model.modules() if isinstance(m, GenerationMixin)]
        self.hosts: list[nn.Module] = [model, *generators, *stacks]  # none once it is removed
        self.options, self.features = options, Features()
        self.generations: dict[nn.Module, Generation] = {}
        features, counters = self.features, self.features.counters
        kept = Features()
        known: dict[nn.Module, Generation] = {}
        if old is not None and blocks == [wrapper.block for wrapper in old.blocks]:
            kept, known = old.features, old.generations
        if options.memory is not None:
            if kept.budget:
                counters.memory = kept.counters.memory
            features.budget = kept.budget or Budget()
            features.budget.configure(options.memory, model, blocks)
        if options.graphs:
            if kept.graphs:
                counters.training = kept.counters.training
                counters.generation = kept.counters.generation
            # A graph's key does not tell safeq's own hooks apart.
            if old and kept.graphs and replace(old.options, memory=options.memory) == options:
                features.graphs, kept.graphs = kept.graphs, None
                self.generations = {each: known.pop(each) for each in generators if each in known}
            is_auto = options.graphs == "auto"
            room = features.graphs.room if features.graphs else Room()
            if features.graphs is None:
                features.graphs = TrainingGraphs(counters.training, checkpoint, room, is_auto)
            for each in generators:
                if each not in self.generations:
                    self.generations[each] = Generation(each, counters.generation, room, options)

        self.stacks = [StackWrapper(self, stack, blocks) for stack, blocks in stacks.items()]
        self.blocks: list[BlockWrapper] = [each for stack in self.stacks for each in stack.blocks]
        self._with_heads: list[Any] = [
            m for m in model.modules() if hasattr(type(m), "get_output_embeddings")
        ]
        for generation in self.generations.values():
            for name, method in generation.hooks().items():
                Hook(self, generation.model, method, name).attach()
        self.optimizations: list[Optimization] = []
        if options.fuse:
            self.optimizations += FusedOperations(model, stacks), ChunkedLoss(model, stacks)
            self.optimizations.append(TrlHead(model, self._attach))
        if options.dedup:
            self.optimizations.append(Dedup(model, stacks))
        for optimized in [found for each in self.optimizations for found in each.methods()]:
            self._attach(optimized)
        for host in self.hosts:
            vars(host)[_ATTRIBUTE] = self

    def _attach(self, method: Method) -> None:
        module, name, function = method
        Hook(self, module, function, name).attach()
        if not isinstance(vars(module).get(_REPLICATE), Hook):
            Hook(self, module, _replicate, _REPLICATE).attach()

    def origin(self) -> tuple[list[nn.Module], dict[str, Any]]:
        return self.hosts, asdict(self.options)

    def is_on_gpu(self) -> bool:
        """Whether a block is. A device map fills the GPUs first, so the first block tells."""
        parts = [stack.blocks[0].block for stack in self.stacks] or self.hosts[:1]
        return any(weight.is_cuda for part in parts for weight in islice(part.parameters(), 1))

    def hook_heads(self) -> None:
        """In each pass, since peft and `resize_token_embeddings` replace a head."""
        for model in self._with_heads:
            head = model.get_output_embeddings()
            if isinstance(head, nn.Module) and not any(
                isinstance(hook, Hook) for hook in head._forward_pre_hooks.values()
            ):
                Hook(self, head, announce).attach()

    def make_room(self, current: Pass) -> None:
        """If the pass may need the memory, free what generation holds, and then training's."""
        graphs = self.features.graphs
        assert graphs is not None
        graphs.room.begin_pass(current)
        if graphs.room.is_scarce() and (graphs.is_auto or current.trains):
            for generation in self.generations.values():
                generation.make_room()
            if graphs.workspaces and graphs.room.is_scarce(measure_again=True):
                graphs.make_room()

    def free_graphs(self) -> None:
        for part in filter(None, (self.features.graphs, *self.generations.values())):
            part.free()

    def close(self) -> None:
        self.free_graphs()
        self.features.graphs = self.features.budget = None
        self.hosts, self.generations, self._with_heads, self.optimizations = [], {}, [], []


def install(model: nn.Module, options: Options) -> None:
    """Wrap the model's blocks as the options ask, in place of any earlier wrappers."""
    if not (options.dedup or options.fuse or options.graphs or options.memory):
        remove(model)
        return
    # A part of a patched model stands for all of it.
    model = next((root for root in _roots(model) if model in root.modules()), model)
    replaced = _detach(model)
    ModelWrapper(model, options, old=replaced[0] if len(replaced) == 1 else None)
    for wrapper in replaced:
        wrapper.close()


def remove(model: nn.Module) -> None:
    """Take off every wrapper, and free the graphs. Harmless when there is none."""
    for wrapper in _detach(model):
        wrapper.close()


def wrappers_in(model: nn.Module) -> list[ModelWrapper]:
    """Usually one or none. A copy gets its own now, if it has not been used yet."""
    for each in _placed(model):
        if isinstance(each, SavedOptions):
            each.restore()
    return _installed(model)


@contextlib.contextmanager
def without_recomputation(model: nn.Module) -> Iterator[None]:
    """Call checkpointed blocks directly, past graphs and the budget.

    The flags stay on, so that the forward pass makes the same choices, such as about a cache.
    """
    wrappers_in(model)
    tables = [vars(module) for module in model.modules() if CHECKPOINT_FUNCTION in vars(module)]
    with contextlib.ExitStack() as undo:
        for table in tables:
            undo.callback(table.update, {CHECKPOINT_FUNCTION: table[CHECKPOINT_FUNCTION]})
            table[CHECKPOINT_FUNCTION] = call_directly
        yield


@contextlib.contextmanager
def without_options(model: nn.Module) -> Iterator[None]:
    """Run the model's own methods and blocks, as if every option were off. Recompute nothing."""
    with without_recomputation(model), contextlib.ExitStack() as undo:
        for wrapper in wrappers_in(model):
            undo.callback(setattr, wrapper, "hosts", wrapper.hosts)
            wrapper.hosts = []  # which makes its hooks idle
        yield


def stacks_of(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """The blocks that transformers can checkpoint, under the module that calls them."""
    stacks: dict[nn.Module, list[nn.Module]] = {}

    def search(module: nn.Module, stack: nn.Module) -> None:
        for child in module.children():
            if isinstance(child, GradientCheckpointingLayer):
                stacks.setdefault(stack, []).append(child)
            else:
                search(child, stack if isinstance(child, nn.ModuleList) else child)

    search(model, model)
    return stacks


def _replicate(stock: Callable[[], nn.Module]) -> nn.Module:
    """DataParallel copies a module's attributes, and a copied hook would run the original."""
    replica = stock()
    for name in [name for name, value in vars(replica).items() if isinstance(value, Hook)]:
        _put_back(replica, name)
    return replica


def _embeddings(stack: nn.Module) -> list[nn.Embedding]:
    return [child for child in stack.children() if isinstance(child, nn.Embedding)]


def _placed(model: nn.Module) -> list[Placed]:
    """The attributes. Pre-hooks are left out, since models may share an embedding or a head."""
    values = (value for module in model.modules() for value in vars(module).values())
    return list(dict.fromkeys(value for value in values if issubclass(type(value), Placed)))


def _installed(model: nn.Module) -> list[ModelWrapper]:
    return [each for each in _placed(model) if isinstance(each, ModelWrapper) and each.hosts]


def _roots(model: nn.Module) -> list[nn.Module]:
    """The models that were patched: this one, parts of it, or one around it."""
    return list(dict.fromkeys(root for each in _placed(model) for root in each.origin()[0][:1]))


def _detach(model: nn.Module) -> list[ModelWrapper]:
    """Take all that is `Attached` off the model, and off any model that was patched around it."""
    wrappers = _installed(model)
    for module in {module for root in (model, *_roots(model)) for module in root.modules()}:
        for name in [name for name, value in vars(module).items() if _is_attached(value)]:
            _put_back(module, name)
        for key in [key for key, hook in module._forward_pre_hooks.items() if _is_attached(hook)]:
            for table in call_hook_tables(module).values():
                if isinstance(table, dict):
                    table.pop(key, None)
    return wrappers


def _is_attached(value: Any) -> bool:
    """The pickles of earlier releases hold one in a `partial`."""
    return issubclass(type(value.func if type(value) is partial else value), Attached)


def _put_back(module: nn.Module, name: str) -> None:
    value = vars(module)[name]
    # Another library may keep the method under a name of its own, which must stay.
    is_kept_aside = isinstance(value, Placed) and value.name not in (None, name)
    if is_kept_aside and isinstance(value, Hook) and name not in FORWARD_SLOTS:
        return  # accelerate looks for this very object when it unwraps
    while _is_attached(value):
        value = value.stock() if is_kept_aside else getattr(value, "previous", None)
    _set(module, name, value)


def _set(module: nn.Module, name: str, value: Any) -> None:
    if value is None:
        del vars(module)[name]
    else:
        vars(module)[name] = value
