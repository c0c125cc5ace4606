"""Parents that use a linear layer's `.weight` in place of calling the layer.

Once that weight is quantized they get its packed bytes, and no adapter on the layer takes part.
"""

import weakref
from collections.abc import Iterator
from inspect import unwrap
from types import FunctionType
from typing import Any, NamedTuple

from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from safeq.diagnosis.code_names import own_names
from safeq.diagnosis.known_parents import USES
from safeq.nn.merge_steps import base_of
from safeq.weights.floats import sharers

_LIBRARIES = ("transformers", "diffusers", "torch.")  # the first includes the Hub's remote code


class Read(NamedTuple):
    """One use of a layer's weight by a parent."""

    layer: nn.Module  # as the parent holds it, which may be inside an adapter layer
    reader: str  # the parent's class
    values: bool  # False if only the dtype is taken
    always: bool  # False if only some calls reach it


# For each layer that a first call was seen to read: the rest of its `Read`.
seen_reads: weakref.WeakKeyDictionary[nn.Module, tuple[str, bool, bool]]
seen_reads = weakref.WeakKeyDictionary()


def must_stay_dense(model: nn.Module) -> list[str]:
    """The linear layers that break if quantized: their weight is tied, or a parent reads it.

    It needs no values, so the model may be on the meta device.
    """
    dense = {read.layer for read in weight_reads(model)} | set(sharers(model))
    for module in model.modules():  # transformers ties weights only once it has loaded them
        for pair in vars(module).get("all_tied_weights_keys", {}).items():
            dense.update(_descend(module, key.split(".")[:-1]) for key in pair)
    return [
        name
        for name, module in model.named_modules()
        if module in dense and isinstance(module, nn.Linear | Conv1D)
    ]


def bypassed_lora(model: nn.Module) -> dict[str, Read]:
    """The linear LoRA layers whose parent takes the weight and never calls the layer, by name."""
    reads: dict[Any, Read] = {r.layer: r for r in weight_reads(model) if r.values and r.always}
    return {
        name: reads[module]
        for name, module in model.named_modules()
        if module in reads and isinstance(module, lora.LoraLayer) and module.lora_B
    }


def weight_reads(model: nn.Module) -> Iterator[Read]:
    """Those of the known parents, and those that were seen."""
    for name, module in model.named_modules():
        if name.endswith("base_layer"):
            continue  # peft's layer around a MultiheadAttention adds the adapter before the read
        if (seen := seen_reads.get(base_of(module))) is not None:
            yield Read(module, *seen)
        for kind in type(module).mro() if module._modules else ():
            if kind.__name__ in USES and kind.__module__.startswith(_LIBRARIES):
                yield from _known_reads(module, kind.__name__)
            forward = vars(kind).get("forward")
            if isinstance(forward, FunctionType) and "super" not in own_names(unwrap(forward)):
                break


def _known_reads(parent: nn.Module, kind: str) -> Iterator[Read]:
    for use in USES[kind]:
        for path in use.layers.split():
            layer = _descend(parent, path.split("."))
            linear = layer is not None and isinstance(base_of(layer), nn.Linear | Conv1D)
            if linear and not isinstance(layer, lora.ParamWrapper) and use.when(parent, layer):
                yield Read(layer, kind, use.values, use.always)


def _descend(module: Any, path: list[str]) -> Any:
    """The submodule at `path`, or None."""
    for step in path:
        module = getattr(module, "_modules", {}).get(step)
    return module
