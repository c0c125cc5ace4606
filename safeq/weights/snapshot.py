"""Undoing what a trial forward pass does to bitsandbytes layers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from safeq.weights.live import is_writable, layers_and_stacks
from safeq.weights.signatures import signed_objects
from safeq.weights.watch import WATCH


@contextmanager
def preserved_state(model: nn.Module) -> Iterator[None]:
    """Put every quantized layer back as it was.

    A stock forward moves scales, casts the bias, and can quantize damaged data again. A patched one
    writes repairs. Both only rebind attributes, so references are all that must be kept.
    """
    attributes: list[tuple[dict, dict]] = []
    tensors: list[tuple[torch.Tensor, type, torch.Tensor]] = []
    for _, layer in layers_and_stacks(model):
        if not is_writable(layer) or layer.weight.is_meta:
            continue
        owners = [layer, layer.weight, vars(layer).get("state"), vars(layer).get(WATCH)]
        owners += signed_objects(layer)
        held = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        attributes += [(entries, dict(entries)) for entries in [*held, layer._parameters]]
        tensors += [(p, type(p), p.data) for p in layer.parameters(recurse=False)]
    try:
        yield
    finally:
        for parameter, kind, data in tensors:
            parameter.__class__, parameter.data = kind, data
        for entries, before in attributes:
            entries.clear()
            entries.update(before)
