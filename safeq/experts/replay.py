"""What a CUDA graph of a layer of experts would bake in."""

from collections.abc import Hashable

from torch import Tensor

from safeq.experts.lora import ParamWrapper
from safeq.experts.module import Experts
from safeq.weights import current_weight


def replay_key(layer: Experts | ParamWrapper) -> tuple[Hashable, ...]:
    """A value that changes whenever a graph of `layer` goes stale.

    For experts it covers the stacks, their biases and merged adapters, and for a wrapper its own
    adapters. It leaves out the wrapper's base layer, the experts' other attributes, and hooks.
    """
    if isinstance(layer, ParamWrapper):
        parts = [(_place(p.A), _place(p.B), p.scaling) for p in layer.adapters_in_effect()]
        return (layer.disable_adapters, *parts)
    key: list[Hashable] = [layer.compute_dtype]
    for stack in layer.stacks():
        # A view is compared by identity, and keeps the addresses in it from being reused.
        weight = current_weight(stack)
        key += [weight, stack.unmerged_weight(weight), _place(layer.bias_of(stack))]
        key += [(_place(step.A), _place(step.B), step.scaling) for step in stack.merged_terms]
    return tuple(key)


def _place(t: Tensor | None) -> Hashable:
    return None if t is None else (t.data_ptr(), t.shape, t.dtype, t.requires_grad)
