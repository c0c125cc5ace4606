"""The operations on a quantized weight: check, choose, launch."""

import torch

from safeq.ops import passes
from safeq.ops.experts import Routing, combine, grouped_linear, route
from safeq.ops.linear import linear
from safeq.ops.routing import routes
from safeq.weights import QuantizedWeight

__all__ = ["Routing", "combine", "decode", "grouped_linear", "linear", "route", "routes"]


def decode(weight: QuantizedWeight, dtype: torch.dtype) -> torch.Tensor:
    """The dense [out_features, in_features] weight, rounded once from float32."""
    return passes.dequantize(passes.ready_weight(weight), dtype)
