"""Loading a layer's bytes and scales from a state dict: both, or neither."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import bitsandbytes as bnb
import torch

from safeq.weights.dense_merges import keeping_merge
from safeq.weights.faults import fault, naming, require_tensor
from safeq.weights.fields import Reading
from safeq.weights.live import holds_floats, layer_shape, quantize_for, read_layer, storage_of
from safeq.weights.quantized import QuantizedWeight
from safeq.weights.serialized import STATE_KEYS, read_state_dict
from safeq.weights.view import WeightView


def is_ordinary_load(layer: Any, tensors: Mapping[str, Any], prefix: str) -> bool:
    """Whether nothing quantized is involved, so that torch's own loading is right."""
    if any(prefix + key in tensors for key in STATE_KEYS):
        return False
    return prefix + "weight" not in tensors or (
        holds_floats(layer) and _is_float_matrix(tensors[prefix + "weight"], layer)
    )


def read_incoming(layer: Any, tensors: Mapping[str, Any], prefix: str) -> Reading:
    """What `tensors` would make the layer's weight: validated, on its device, and not shared."""
    with naming(prefix.removesuffix(".") or type(layer).__name__):
        incoming = require_tensor(tensors.get(prefix + "weight"), "weight")
        device = incoming.device if layer.weight.is_meta else layer.weight.device
        if not any(prefix + key in tensors for key in STATE_KEYS):
            if _is_float_matrix(incoming, layer):
                floats = incoming.to(device)
                reading = quantize_for(layer, floats)
                nearest = QuantizedWeight.of(reading.weight)
                return replace(reading, weight=keeping_merge(nearest, [floats], floats.dtype))
            if _same_bytes(incoming, layer.weight):  # the layer's own scales still belong to them
                return read_layer(layer)

        reading = read_state_dict(tensors, prefix, layer_shape(layer))
        weight = reading.weight
        four_bit = isinstance(layer, bnb.nn.Linear4bit)
        if four_bit == (weight.format.kind == "int8"):
            expected = "a 4-bit weight" if four_bit else "an int8 weight"
            raise fault("invalid-state", "weight", expected, weight.format.kind)
    data, scales = (part.to(device, copy=True) for part in (weight.data, weight.scales))
    tables = None if weight.tables is None else weight.tables.to(device)
    storage = storage_of(layer) if four_bit else reading.storage
    return replace(reading, weight=WeightView(weight.format, data, scales, tables), storage=storage)


def _is_float_matrix(value: Any, layer: Any) -> bool:
    floats = isinstance(value, torch.Tensor) and value.is_floating_point()
    return floats and value.shape == layer_shape(layer)


def _same_bytes(incoming: torch.Tensor, held: torch.Tensor) -> bool:
    if held.is_meta:
        return False
    first, second = (t.data.reshape(-1).contiguous().view(torch.uint8) for t in (incoming, held))
    return torch.equal(first.to(second.device), second)
