"""The operations on a quantized weight: check, plan, launch."""

from safeq.ops.describing import routes
from safeq.ops.experts import combine, grouped_linear, route
from safeq.ops.linear import linear
from safeq.ops.planning import decode
from safeq.ops.racing import Matmul, verdicts

__all__ = ["Matmul", "combine", "decode", "grouped_linear", "linear", "route", "routes", "verdicts"]
