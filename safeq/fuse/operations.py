"""Fusing the operations of a block: which modules get a faster `forward`, and the report."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from safeq import backends
from safeq.fuse.norm import FusedNorm
from safeq.fuse.parents import FusedParent
from safeq.fuse.rope import with_fused_rope
from safeq.nn.hooks import Attached, forward_replaced
from safeq.nn.linear import QuantizedLinear
from safeq.nn.optimization import Method, Stacks
from safeq.nn.swap import base_of
from safeq.ops import fusion
from safeq.private.accelerate import OLD_FORWARD
from safeq.report import counted

_KERNELS = "rms_norm", "gate", "rope", "attend"  # parts of the names of the kernels used here


class FusedOperations:
    def __init__(self, model: nn.Module, stacks: Stacks) -> None:
        self._norms: list[FusedNorm] = []
        self._parents: list[FusedParent] = []
        blocks = {block for blocks in stacks.values() for block in blocks}
        inside = {module for block in blocks for module in block.modules()} - blocks
        norms: dict[Any, Any] = {}
        ropes: dict[Any, Any] = {}
        for module in dict.fromkeys(each for stack in stacks for each in _modules(stack)):
            if forward_replaced(module):
                continue
            if not module._modules:
                if _has_one_vector(module) and (norm := FusedNorm(module, norms)).constants:
                    self._norms.append(norm)
            elif module in inside:
                parent = FusedParent(module, ropes)
                if parent.groups or parent.with_rope():
                    self._parents.append(parent)

    def methods(self) -> Iterable[Method]:
        fused: list[Any] = [*self._norms, *self._parents]
        # accelerate's hook, which moves inputs and weights, stays on the outside.
        return [Method(each.module, _slot(each.module), each) for each in fused]

    def describe(self) -> Iterable[str]:
        norms = [each for each in self._norms if each.constants and _is_in_place(each)]
        parents = list(filter(_is_in_place, self._parents))
        modules = [each.module for each in norms] + [each.module for each in parents]
        tensors = (t for module in modules for t in module.parameters())
        if (device := next((t.device for t in tensors if not t.is_meta), None)) is None:
            return
        # Liger replaces RoPE's function in the model's file.
        ropes = [each for each in parents if each.with_rope() and with_fused_rope(each.module)]
        gates = [each for each in parents if each.activation()]
        counts = (len(norms), "norm"), (len(ropes), "RoPE"), (len(gates), "gated activation")
        found = ", ".join(counted(number, noun) for number, noun in counts if number)
        if found and (reason := fusion.why_unfused(device)) is None:
            yield f"Fused kernels run {found}."
            yield from (s for s in backends.disabled() if any(name in s for name in _KERNELS))
        elif found and device.type != "cpu":
            yield f"Norms, RoPE and gated activations are not fused: {reason}."
        if not all(fusion.why_unfused(device, name) for name in ("cuda", "triton", "cpu")):
            yield from _sharing(parents)


def _sharing(parents: list[FusedParent]) -> Iterator[str]:
    refusals = collections.Counter(
        parent.refusal
        for parent in parents
        for names in parent.groups
        if any(isinstance(base_of(parent.module._modules.get(n)), QuantizedLinear) for n in names)
    )
    for refusal, number in refusals.items():
        subject = f"{counted(number, 'group')} of layers with one input"
        if refusal is None:
            yield f"Launches are shared within {subject}."
        else:
            yield f"No launch is shared within {subject}, because {refusal}."


def _modules(module: nn.Module) -> Iterator[nn.Module]:
    """All that is below it, except peft's layers and their parts."""
    for child in module.children():
        if not isinstance(child, BaseTunerLayer):
            yield child
            yield from _modules(child)


def _has_one_vector(module: nn.Module) -> bool:
    parameters = dict(module.named_parameters())
    return parameters.keys() == {"weight"} and parameters["weight"].ndim == 1


def _slot(module: nn.Module) -> str:
    return OLD_FORWARD if OLD_FORWARD in vars(module) else "forward"


def _is_in_place(fused: Any) -> bool:
    """Liger and Hub kernels overwrite a module's `forward`."""
    hook: Callable[..., Any] | None = vars(fused.module).get(_slot(fused.module))
    while isinstance(hook, Attached) and getattr(hook, "function", None) is not fused:
        hook = hook.previous
    return isinstance(hook, Attached)
