"""The operations on a quantized weight: check, plan, launch."""

from safeq.ops.autotune import autotune_results
from safeq.ops.dora import dora_scale, scale
from safeq.ops.linear import linear, shared_linear
from safeq.ops.moe import combine, grouped_linear, route
from safeq.ops.multi_lora import add_multi_lora
from safeq.ops.planning import dequantize, describe_plans

__all__ = [
    "add_multi_lora",
    "autotune_results",
    "combine",
    "dequantize",
    "describe_plans",
    "dora_scale",
    "grouped_linear",
    "linear",
    "route",
    "scale",
    "shared_linear",
]
