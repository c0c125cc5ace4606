"""Puts the training and generation stand-ins on a model, and takes them off."""

import copyreg
import functools
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from safeq.blocks import Installation, stacks_of
from safeq.graphs.generation import Generation
from safeq.graphs.training import ReplayedCheckpoint, Training
from safeq.private import NO_GRAPHS, obstacle

_PARTS = {"training": Training, "checkpoint": ReplayedCheckpoint, "generation": Generation}


class Graphs(Installation):
    """A model's graphs, and the record of how its calls ran."""

    ATTRIBUTE = "_safeq_graphs"

    def __init__(self, model: nn.Module) -> None:
        self.training = Training()
        self.generations = [
            Generation(module) for module in model.modules() if isinstance(module, GenerationMixin)
        ]
        stacks = stacks_of(model)
        self.checkpoints = [
            ReplayedCheckpoint(block, self.training) for each in stacks.values() for block in each
        ]
        self._install([model, *(generation.model for generation in self.generations)], list(stacks))
        for stack in stacks:
            vars(stack)["_apply"] = functools.partial(self.move, stack)
        for generation in self.generations:
            generation.attach()

    @classmethod
    def blank_part(cls, kind: str) -> Any:
        """Pickles name this method, so that the parts' classes stay private."""
        return Training() if kind == "training" else object.__new__(_PARTS[kind])

    def describe(self) -> list[str]:
        """What has been replayed so far, and why the rest was not."""
        if not self._hosts:
            return ["removed"]
        lines = self.training.ledger.describe() or [f"training: {self._training_outlook()}"]
        for generation in self.generations:
            outlook = self._obstacle() or "generate() will replay its decode step"
            lines += generation.ledger.describe() or [f"generation: {outlook}"]
        return lines

    def _training_outlook(self) -> str:
        if not self.checkpoints:
            return "runs eagerly: the model has no blocks that transformers can checkpoint"
        return self._obstacle() or f"{len(self.checkpoints)} blocks will be replayed"

    def _obstacle(self) -> str | None:
        if reason := obstacle(NO_GRAPHS):
            return f"runs eagerly: {reason}"
        if any(parameter.is_cuda for parameter in self._hosts[0].parameters()):
            return None
        return "runs eagerly while the model is not on a CUDA device"

    def begin_pass(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if torch.compiler.is_compiling() or not self._hosts:
            return
        if not (module.training and torch.is_grad_enabled()):
            return
        for checkpoint in self.checkpoints:
            checkpoint.attach()
        if plain := [part for part in self.checkpoints if not part.block.gradient_checkpointing]:
            coming = self._blocks_after(module)
            for part in plain:
                if part.block in coming:
                    part.borrow_forward()
        embeddings = (m for m in (module, *module.children()) if isinstance(m, nn.Embedding))
        self.training.begin_pass(len(plain), max((m.num_embeddings for m in embeddings), default=0))
        for generation in self.generations:  # training needs the key-value cache's memory
            generation.make_room()

    def _blocks_after(self, module: nn.Module) -> set[nn.Module]:
        """Those of this stack, or this embedding's. A DataParallel replica has none."""
        for stack in self._hosts:
            if module is stack or (isinstance(module, nn.Embedding) and module in stack.children()):
                return set(stacks_of(stack).get(stack, ()))
        return set()

    def move(self, stack: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Stands in for `_apply`, so that `model.cpu()` leaves nothing on the GPU."""
        before = [parameter.data_ptr() for parameter in stack.parameters()]
        type(stack)._apply(stack, *args, **kwargs)
        if before != [parameter.data_ptr() for parameter in stack.parameters()]:
            for part in self._parts:
                part.free()
            self.training.workspaces.clear()
        return stack

    @property
    def _parts(self) -> list[ReplayedCheckpoint | Generation]:
        return [*self.checkpoints, *self.generations]

    def remove(self) -> None:
        for generation in self.generations:
            generation.detach()
        for host in self._hosts:
            if getattr(vars(host).get("_apply"), "func", None) == self.move:
                del vars(host)["_apply"]
        self.training.workspaces.clear()
        self.generations = []
        super().remove()


def _reduce(kind: str, part: Any) -> tuple[Any, ...]:
    return Graphs.blank_part, (kind,), part.__getstate__()


Graphs.__module__ = "safeq.graphs"  # what pickles name
for _kind, _class in _PARTS.items():
    copyreg.pickle(_class, functools.partial(_reduce, _kind))


def install(model: nn.Module) -> Graphs:
    """Replay the model's blocks and decode step from now on. Idempotent."""
    found = Graphs.found_in(model)
    if len(found) == 1:
        return found[0]
    remove(model)
    return Graphs(model)


def remove(model: nn.Module) -> None:
    """Run eagerly again and free the graphs. Harmless when nothing is installed."""
    Graphs.remove_from(model)
