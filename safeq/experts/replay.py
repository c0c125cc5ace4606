"""What a CUDA graph of a layer of experts would bake in."""

from collections.abc import Hashable

from torch import Tensor

from safeq.experts.lora import ParamWrapper
from safeq.experts.module import Experts
from safeq.weights import current_weight


def replay_key(layer: Experts | ParamWrapper) -> tuple[Hashable, ...]:
    """A value that changes whenever a graph of `layer` goes stale.

    For experts it covers the stacks and their biases, and for a wrapper its own adapters. It covers
    neither the wrapper's base layer, nor the experts' activation and other attributes, nor hooks.
    """
    if isinstance(layer, ParamWrapper):
        factors = layer.factors(layer.names_in_effect())
        return tuple((_place(part.A), _place(part.B), part.scaling) for part in factors)
    # A view is compared by identity, and keeps the addresses in it from being reused.
    parts = [(current_weight(stack), _place(layer.bias_of(stack))) for stack in layer.stacks()]
    return (layer.compute_dtype, *parts)


def _place(t: Tensor | None) -> Hashable:
    return None if t is None else (t.data_ptr(), t.shape, t.dtype, t.requires_grad)
