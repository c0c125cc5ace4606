"""Puts the training and generation stand-ins on a model, and takes them off."""

import copyreg
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin
from transformers.modeling_layers import GradientCheckpointingLayer

from safeq.graphs.generation import Generation
from safeq.graphs.training import ReplayedCheckpoint, Training
from safeq.private import NO_GRAPHS, obstacle

_ATTRIBUTE = "_safeq_graphs"
_PARTS = {"training": Training, "checkpoint": ReplayedCheckpoint, "generation": Generation}


class Graphs:
    """A model's graphs, and the record of how its calls ran."""

    def __init__(self, model: nn.Module) -> None:
        self.training = Training()
        self.checkpoints: list[ReplayedCheckpoint] = []
        self.generations = [
            Generation(module) for module in model.modules() if isinstance(module, GenerationMixin)
        ]
        stacks: dict[nn.Module, None] = {}
        for stack, block in _blocks(model, model):
            self.checkpoints.append(ReplayedCheckpoint(block, self.training))
            stacks[stack] = None
        # peft calls a bare stack's `forward` directly, past its hooks, but not its embedding's.
        embeddings = [m for stack in stacks for m in stack.children() if type(m) is nn.Embedding]
        self._hooks = [m.register_forward_pre_hook(self.begin_pass) for m in (*stacks, *embeddings)]
        self._hosts = [model, *stacks, *(generation.model for generation in self.generations)]
        for host in self._hosts:
            vars(host)[_ATTRIBUTE] = self
        for stack in stacks:
            vars(stack)["_apply"] = functools.partial(self.move, stack)
        for part in self._parts:
            part.attach()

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
        count = sum(bool(part.block.gradient_checkpointing) for part in self.checkpoints)
        if not self.checkpoints:
            return "runs eagerly: the model has no blocks that transformers can checkpoint"
        if reason := self._obstacle():
            return reason
        if not count:
            return "runs eagerly while gradient checkpointing is off"
        return f"{count} checkpointed blocks will be replayed"

    def _obstacle(self) -> str | None:
        if reason := obstacle(NO_GRAPHS):
            return f"runs eagerly: {reason}"
        if any(parameter.is_cuda for parameter in self._hosts[0].parameters()):
            return None
        return "runs eagerly while the model is not on a CUDA device"

    def begin_pass(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not (module.training and torch.is_grad_enabled()):
            return
        for checkpoint in self.checkpoints:
            checkpoint.attach()
        for workspace in self.training.workspaces.values():
            workspace.begin_pass()
        for generation in self.generations:  # training needs the key-value cache's memory
            generation.make_room()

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
        for part in self._parts:
            part.detach()
        for hook in self._hooks:
            hook.remove()
        for host in self._hosts:
            vars(host).pop(_ATTRIBUTE, None)
            if getattr(vars(host).get("_apply"), "func", None) == self.move:
                del vars(host)["_apply"]
        self.training.workspaces.clear()
        # A report may outlive the model.
        self.checkpoints, self.generations, self._hosts, self._hooks = [], [], [], []


def _reduce(kind: str, part: Any) -> tuple[Any, ...]:
    return Graphs.blank_part, (kind,), part.__getstate__()


Graphs.__module__ = "safeq.graphs"  # what pickles name
for _kind, _class in _PARTS.items():
    copyreg.pickle(_class, functools.partial(_reduce, _kind))


def install(model: nn.Module) -> Graphs:
    """Replay the model's checkpointed blocks and decode step from now on. Idempotent."""
    found = _installed(model)
    if len(found) == 1:
        return found[0]
    remove(model)
    return Graphs(model)


def remove(model: nn.Module) -> None:
    """Run eagerly again and free the graphs. Harmless when nothing is installed."""
    for graphs in _installed(model):
        graphs.remove()


def _installed(model: nn.Module) -> list[Graphs]:
    return list({vars(m)[_ATTRIBUTE]: None for m in model.modules() if _ATTRIBUTE in vars(m)})


def _blocks(module: nn.Module, stack: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each checkpointable block, with the module whose forward pass calls it."""
    for child in module.children():
        if isinstance(child, GradientCheckpointingLayer):
            yield stack, child
        else:
            yield from _blocks(child, stack if isinstance(child, nn.ModuleList) else child)
