"""Quantized weights: their formats, and how they are read, validated, rounded and kept intact."""

from safeq.private.torch import is_sharded
from safeq.weights import int4, mxfp4
from safeq.weights.bnb.guarded import GuardedLayer, replace_weight
from safeq.weights.bnb.layers import (
    LAYER_TYPES,
    STATE_ATTRIBUTES,
    compute_dtype,
    has_4bit_state,
    holds_floats,
    is_4bit,
    is_packed,
    keeps_floats,
    layers_and_stacks,
    quantized_layers,
    saved_shape,
)
from safeq.weights.bnb.read import from_layer, traced
from safeq.weights.bnb.repair import plan_repairs, release
from safeq.weights.bnb.state_dict import from_state_dict
from safeq.weights.bnb.tracking import current_weight, last_weight, revalidate, signature
from safeq.weights.format import Format, QuantizedWeight, dequantize, row_range, slices
from safeq.weights.quantize import quantize_dense, quantize_nearest
from safeq.weights.rounding import is_finite

__all__ = [
    "LAYER_TYPES",
    "STATE_ATTRIBUTES",
    "Format",
    "GuardedLayer",
    "QuantizedWeight",
    "compute_dtype",
    "current_weight",
    "dequantize",
    "has_4bit_state",
    "holds_floats",
    "int4",
    "is_4bit",
    "is_finite",
    "is_packed",
    "is_sharded",
    "keeps_floats",
    "last_weight",
    "layers_and_stacks",
    "mxfp4",
    "plan_repairs",
    "quantize_dense",
    "quantize_nearest",
    "quantized_layers",
    "release",
    "replace_weight",
    "revalidate",
    "row_range",
    "saved_shape",
    "signature",
    "slices",
    "traced",
]

QuantizedWeight.from_layer = staticmethod(from_layer)
QuantizedWeight.from_state_dict = staticmethod(from_state_dict)
