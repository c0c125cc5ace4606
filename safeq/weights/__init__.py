"""Quantized weights: their formats, and how they are read, validated and kept intact.

This is the only package that knows bitsandbytes' attribute names and state-dict keys.
"""

from safeq.private.torch import is_sharded
from safeq.weights.format import Format
from safeq.weights.guarded import GuardedLayer, replace_weight
from safeq.weights.live import compute_dtype, keeps_floats, quantized_layers
from safeq.weights.quantized import QuantizedWeight
from safeq.weights.repairs import plan_repairs, release
from safeq.weights.signatures import signature
from safeq.weights.tracing import traced
from safeq.weights.watch import current_weight, last_weight

__all__ = [
    "Format",
    "GuardedLayer",
    "QuantizedWeight",
    "compute_dtype",
    "current_weight",
    "is_sharded",
    "keeps_floats",
    "last_weight",
    "plan_repairs",
    "quantized_layers",
    "release",
    "replace_weight",
    "signature",
    "traced",
]
