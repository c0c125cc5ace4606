"""The layer in differentiable torch, for transforms and derivatives that kernels cannot follow."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn.functional import linear

from safeq.adapter import Adapter
from safeq.backends.decoding import decode
from safeq.backends.specs import Math
from safeq.ops.gradients import Wanted
from safeq.weights import QuantizedWeight


def output(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, adapter: Adapter | None, math: Math
) -> Tensor:
    bias = None if bias is None else bias.to(math.product)
    y = linear(x.to(math.product), decode(weight, math.decoded), bias)
    if adapter is None:
        return y
    inputs, A, B = (t.to(math.adapter) for t in (x, adapter.A, adapter.B))
    if adapter.mask is not None:
        inputs = inputs * adapter.mask.factors(inputs.reshape(-1, x.shape[-1])).view(x.shape)
    return y.float() + adapter.scaling * linear(linear(inputs, A), B).float()


def gradients(
    dy: Tensor, x: Tensor | None, x_shape: tuple[int, ...], x_dtype: torch.dtype,
    weight: QuantizedWeight, adapter: Adapter | None, math: Math, wanted: Wanted,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """dX, dA and dB, for `create_graph` and `is_grads_batched`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        if x is None:  # dX does not depend on it
            x = weight.data.new_zeros(x_shape, dtype=x_dtype).requires_grad_()
        # Views, so that no path through an earlier use of the same tensors is counted.
        own: list[Any] = [x.view_as(x)]
        if adapter is not None:
            adapter = adapter._replace(
                A=adapter.A.view_as(adapter.A), B=adapter.B.view_as(adapter.B)
            )
            own += adapter.A, adapter.B
        y, inputs = output(own[0], weight, None, adapter, math), list(compress(own, wanted))
        found = iter(inputs and grad(y, inputs, dy.to(y.dtype), create_graph=create_graph))
    return tuple(next(found) if want else None for want in wanted)
