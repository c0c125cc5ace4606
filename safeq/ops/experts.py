"""The operations of a mixture of experts: route, multiply by group, combine.

A pair is one token and one of its `top_k` experts. Rows are always in pair order, token by token.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from safeq.adapter import Adapter
from safeq.ops import passes
from safeq.weights import QuantizedWeight


class Routing(NamedTuple):
    """Which expert each pair goes to."""

    experts: Tensor  # [tokens, top_k]; an index outside [0, count) means no expert
    expert_count: int


def route(experts: Tensor, count: int) -> Routing:
    return Routing(experts, count)


def grouped_linear(
    x: Tensor,
    weight: QuantizedWeight,
    routing: Routing,
    bias: Tensor | None,
    adapter: Adapter | None,
    compute_dtype: torch.dtype | None,
    *,
    transposed: bool = False,
) -> Tensor:
    """Each pair's row of `x` times its expert's matrix, plus that expert's bias and adapter."""
    count, experts = routing.expert_count, routing.experts.reshape(-1)
    dtype = compute_dtype or x.dtype
    stack = passes.dequantize(passes.ready_weight(weight), dtype).unflatten(0, (count, -1))
    stack = stack.mT if transposed else stack
    if len(x) != len(experts):
        x = x.repeat_interleave(routing.experts.shape[1], dim=0)
    y = x.new_zeros(len(experts), stack.shape[1])
    for expert in range(count):
        pairs = (experts == expert).nonzero()[:, 0]
        rows = F.linear(x[pairs].to(dtype), stack[expert]).float()
        if adapter is not None:
            A = adapter.A.unflatten(0, (count, -1))[expert]
            B = adapter.B.unflatten(1, (-1, count))[..., expert]
            rows = rows + adapter.scaling * F.linear(F.linear(x[pairs].to(A.dtype), A), B)
        y[pairs] = (rows if bias is None else rows + bias[expert]).to(y.dtype)
    return y


def combine(y: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its pairs' rows, in float32."""
    return (y.unflatten(0, weights.shape).float() * weights.float()[..., None]).sum(1).to(y.dtype)
