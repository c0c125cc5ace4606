"""Modules that call linear layers: attention, with its RoPE, and the gated MLP."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from safeq.backends.launch import Activation
from safeq.backends.specs.weight import ACTIVATIONS
from safeq.fuse.observe import Reads, Term, agree, attempt, child_called, made_up, trace
from safeq.fuse.rope import with_fused_rope
from safeq.nn.hooks import forward_replaced, intercepted, siblings
from safeq.nn.linear import QuantizedLinear
from safeq.nn.shared import gated_output, shared_outputs
from safeq.nn.swap import base_of
from safeq.ops import fusion
from safeq.private.kernels import replaceable_functions

_MOST_SIBLINGS = 3
_METADATA = {".shape", ".size", ".dtype", ".device", ".ndim", ".dim"}


class Gated(NamedTuple):
    """The children's names in a forward that is `down(activation(gate(x)) * up(x))`."""

    gate: str
    up: str
    activation: str
    down: str


class FusedParent:
    """In place of a module's `forward`. Children are looked up in each call, as peft swaps them."""

    def __init__(self, module: nn.Module, ropes: dict[Any, Any]) -> None:
        """`ropes` holds a copy for each `forward`, which the modules of a model share."""
        self.module, self._ropes = module, ropes
        self.refusal: str | None = None  # why its layers shared no launch, in the last call
        self._activation: _ActivationKind | None = None
        self._observe()

    def _observe(self) -> None:
        module, reads = self.module, Reads(self.module)
        forward: Any = type(module).forward
        log, result = trace(module, reads)
        if forward not in self._ropes:
            self._ropes[forward] = with_fused_rope(module)
        self._rope, self.groups = self._ropes[forward], _groups(module, log)
        is_whole = not hasattr(forward, "__wrapped__")  # a trace leaves decorators out
        self.gated = _gated(log, result) if is_whole and self.groups else None
        self._reads = reads

    def with_rope(self) -> Any:
        """The copy of the forward that fuses RoPE, unless a Hub kernel has taken RoPE's place."""
        for function in replaceable_functions(self.module):
            if forward_replaced(function):
                return None
        return self._rope

    def activation(self) -> Activation | None:
        """That of a gated MLP, if it is known and may be fused."""
        if self.gated is None:
            return None
        children: Any = self.module._modules
        gate, up, module, _ = map(children.get, self.gated)
        kind = self._activation
        if kind is None or kind.module is not module or not kind.reads.hold():
            kind = self._activation = _activation_kind(module)
        # A reentrant checkpoint's first run has no gradients, but must take the same path.
        trains = torch.is_grad_enabled() or self.module.training
        if intercepted(module) or (trains and not all(map(_is_plain, (gate, up)))):
            return None
        return kind.name

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._reads.hold():
            self._observe()
        if self.gated and len(args) == 1 and not kwargs and (name := self.activation()):
            return self._gated_forward(self.gated, name, *args)
        if (forward := self.with_rope()) is None:
            forward = stock
        else:
            args = self.module, *args
        if not self.groups:
            return forward(*args, **kwargs)
        token = siblings.set(_SharedCall(self))
        try:
            return forward(*args, **kwargs)
        finally:
            siblings.reset(token)

    def _gated_forward(self, names: Gated, name: Activation, x: Tensor) -> Any:
        children: Any = self.module._modules
        gate, up, activation, down = map(children.get, names)

        def combine(first: Tensor, second: Tensor) -> Tensor:
            device = first.device
            if (
                fusion.has_kernels(first, False)
                and fusion.are_plain(device, first, second)
                and (first.shape, first.dtype) == (second.shape, second.dtype)
            ):
                return fusion.gated(first, second, name)
            return activation.forward(first) * second

        hidden = gated_output(gate, up, x, name, combine)
        if isinstance(hidden, str):
            self.refusal, hidden = hidden, combine(gate(x), up(x))
        else:
            self.refusal = None
        return down(hidden)


class _SharedCall:
    """One call of a parent. When a group's first layer is called, all of the group are computed."""

    __slots__ = ("_parent", "_ready")

    def __init__(self, parent: FusedParent) -> None:
        self._parent = parent
        self._ready: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def __call__(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        if (ready := self._ready.pop(layer, None)) is not None:
            return ready[1] if ready[0] is x else None
        parent = self._parent
        children: Any = parent.module._modules
        for names in parent.groups:
            if children.get(names[0]) is layer:
                layers = list(map(children.get, names))
                outputs = shared_outputs(layers, x)
                if isinstance(outputs, str):
                    parent.refusal = outputs
                    return None
                parent.refusal = None
                for i in range(1, len(layers)):
                    self._ready[layers[i]] = x, outputs[i]
                return outputs[0]
        return None


def _is_plain(layer: Any) -> bool:
    """Whether no one else can keep its output, which the fused backward pass overwrites."""
    base = layer._modules["base_layer"] if issubclass(type(layer), LoraLayer) else layer
    is_linear = type(base) is nn.Linear or isinstance(base, QuantizedLinear)
    return is_linear and not intercepted(layer, base)


def _groups(module: nn.Module, log: list[Term]) -> list[tuple[str, ...]]:
    """The names of the linear layers that get the same input, while nothing else touches it."""
    groups: list[list[str]] = []
    growing: dict[int, list[str]] = {}  # by input
    for term in log:
        name, x = child_called(term) or ("", None)
        if name and isinstance(base_of(module._modules[name]), nn.Linear):  # type: ignore[arg-type]
            group = growing.get(id(x))
            if group is None or len(group) == _MOST_SIBLINGS or name in group:
                groups.append(group := [])
                growing[id(x)] = group
            group.append(name)
        elif term.operation not in _METADATA:
            for operand in term.operands:
                growing.pop(id(operand), None)
    return [tuple(group) for group in groups if len(group) > 1]


def _gated(log: list[Term], result: Any) -> Gated | None:
    """The input, four children, their calls and one product must be all that the trace holds."""
    down, product = child_called(result) or ("", None)
    if len(log) != 10 or product is None or product.operation != "mul":
        return None
    for first, second in product.operands, product.operands[::-1]:
        activation, inner = child_called(first) or ("", None)
        (gate, x), (up, same) = (child_called(each) or ("", None) for each in (inner, second))
        if x is log[0] and same is x:
            return Gated(gate, up, activation, down)
    return None


class _ActivationKind(NamedTuple):
    module: nn.Module
    reads: Reads
    name: Activation | None


def _activation_kind(module: nn.Module) -> _ActivationKind:
    """Each row has its own size, so that an approximation shows, and so does a clamp."""
    reads = Reads(module)
    with attempt():
        x = made_up(2, 3, 64) * torch.tensor([0.1, 1, 2, 4, 30, 1e5], device="cpu").view(2, 3, 1)
        found = reads.pure_forward()(x.clone())
        for name, function in ACTIVATIONS.items():
            if agree(found, function(x.double())):
                return _ActivationKind(module, reads, name)
    return _ActivationKind(module, reads, None)
