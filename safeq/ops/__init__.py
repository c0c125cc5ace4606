"""The operations on a quantized weight: check, plan, launch."""

from safeq.ops.describing import routes
from safeq.ops.experts import combine, grouped_linear, route
from safeq.ops.linear import linear
from safeq.ops.mixing import mix
from safeq.ops.norms import gains
from safeq.ops.planning import decode
from safeq.ops.racing import Matmul, verdicts
from safeq.ops.scaling import scale

__all__ = [
    "Matmul",
    "combine",
    "decode",
    "gains",
    "grouped_linear",
    "linear",
    "mix",
    "route",
    "routes",
    "scale",
    "verdicts",
]
