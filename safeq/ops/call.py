"""One call of the layer, forward and backward, as autograd and the registered ops both make it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from safeq.backends import reference
from safeq.backends.specs import Math
from safeq.dropout import Mask
from safeq.ops import passes
from safeq.ops.passes import Update, Wanted, ready, ready_weight
from safeq.weights import QuantizedWeight


class Settings(NamedTuple):
    """A call's arguments that are not tensors."""

    math: Math
    scaling: float
    dropout: float


def _update(
    A: Tensor | None, B: Tensor | None, seed: Tensor | None, settings: Settings
) -> Update | None:
    if A is None or B is None:
        return None
    _, scaling, dropout = settings
    if seed is None:
        return Update(ready(A), ready(B), scaling, None)
    scaling = scaling / (1 - dropout) if dropout < 1 else 0.0
    return Update(ready(A), ready(B), scaling, Mask(ready(seed), dropout))


def forward(
    y: Tensor,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    A: Tensor | None,
    B: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
) -> None:
    """Fills y, leaving its version counter alone."""
    if y.numel():
        bias = None if bias is None else ready(bias)
        passes.product(
            y, ready(x), ready_weight(weight), bias, _update(A, B, seed, settings), settings.math
        )


def in_plain_operations(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    A: Tensor | None,
    B: Tensor | None,
    settings: Settings,
) -> Tensor:
    """The output, for torch.func and forward-mode gradients, which kernels cannot follow."""
    (compute, adapter), scaling, dropout = settings
    y = linear(
        x.to(compute), reference.decode(weight, compute), None if bias is None else bias.to(compute)
    )
    if A is None or B is None:
        return y
    inputs = torch.nn.functional.dropout(x.to(adapter), dropout)
    return y.float() + scaling * linear(linear(inputs, A.to(adapter)), B.to(adapter))


def backward(
    dy: Tensor,
    x: Tensor | None,
    x_dtype: torch.dtype,
    weight: QuantizedWeight,
    A: Tensor | None,
    B: Tensor | None,
    seed: Tensor | None,
    settings: Settings,
    wanted: Wanted,
) -> tuple[Tensor | None, ...]:
    """dX, dA and dB, each None unless wanted."""
    weight, update = ready_weight(weight), _update(A, B, seed, settings)
    if dy.numel() and not torch.is_grad_enabled():
        x = None if x is None else ready(x)
        return passes.gradients(ready(dy), x, x_dtype, weight, update, settings.math, wanted)

    # For create_graph=True and for empty batches: the same sums in differentiable operations.
    math, (_, n, k, *_) = settings.math, weight.format
    rows = dy.reshape(-1, n)
    dx = (rows.to(math.compute) @ passes.dequantize(weight, math.compute)).to(x_dtype)
    dA = dB = None
    if update is not None and A is not None and B is not None:  # `update` may hold detached copies
        keep = 1 if update.mask is None else update.mask.factors(dx).to(math.adapter)
        rows, a, b = (t.to(math.adapter) for t in (rows, A, B))
        back = rows @ b * update.scaling
        dx = dx + (back @ a * keep).to(x_dtype)
        if x is not None:
            inputs = x.reshape(-1, k).to(math.adapter) * keep
            dA, dB = (
                (back.T @ inputs).to(A.dtype),
                (rows.T @ (inputs @ a.T * update.scaling)).to(B.dtype),
            )
    results = dx.view(*dy.shape[:-1], k), dA, dB
    return tuple(result if want else None for result, want in zip(results, wanted, strict=True))


def bias_gradient(dy: Tensor) -> Tensor:
    """In float32; autograd casts it to the bias's dtype."""
    return dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32)
