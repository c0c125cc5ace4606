"""One call of the layer, forward and backward, as autograd and the registered ops both make it."""

from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import grad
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

    @property
    def gain(self) -> float:
        """The scaling, with dropout's 1 / (1 - p)."""
        return self.scaling / (1 - self.dropout) if self.dropout < 1 else 0.0


def _update(
    A: Tensor | None, B: Tensor | None, seed: Tensor | None, settings: Settings
) -> Update | None:
    if A is None or B is None:
        return None
    mask = None if seed is None else Mask(ready(seed), settings.dropout)
    return Update(ready(A), ready(B), settings.gain, mask, (A.shape[0], A.dtype, mask is not None))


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
    seed: Tensor | None,
    settings: Settings,
) -> Tensor:
    """The output, for the transforms and higher derivatives that kernels cannot follow."""
    compute, adapter = settings.math
    y = linear(
        x.to(compute), reference.decode(weight, compute), None if bias is None else bias.to(compute)
    )
    if A is None or B is None:
        return y
    inputs = x.to(adapter)
    if seed is not None:
        keep = Mask(seed, settings.dropout).factors(inputs.reshape(-1, x.shape[-1]))
        inputs = inputs * keep.view(x.shape)
    return y.float() + settings.gain * linear(linear(inputs, A.to(adapter)), B.to(adapter))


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
    k = weight.format.in_features
    if torch.is_grad_enabled() or is_legacy_batchedtensor(dy):  # create_graph, is_grads_batched
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
            if x is None:  # dX does not depend on it
                x = weight.data.new_zeros(*dy.shape[:-1], k, dtype=x_dtype).requires_grad_()
            # Views, so that no path through an earlier use of the same tensors is counted.
            own: list[Any] = [None if t is None else t.view_as(t) for t in (x, A, B)]
            y = in_plain_operations(own[0], weight, None, own[1], own[2], seed, settings)
            inputs = list(compress(own, wanted))
            found = iter(inputs and grad(y, inputs, dy.to(y.dtype), create_graph=create_graph))
        return tuple(next(found) if want else None for want in wanted)
    if not dy.numel():
        zeros = [None if t is None else torch.zeros_like(t) for t in (A, B)]
        results = dy.new_zeros(*dy.shape[:-1], k, dtype=x_dtype), *zeros
        return tuple(result if want else None for result, want in zip(results, wanted, strict=True))
    x, update = None if x is None else ready(x), _update(A, B, seed, settings)
    return passes.gradients(
        ready(dy), x, x_dtype, ready_weight(weight), update, settings.math, wanted
    )


def bias_gradient(dy: Tensor) -> Tensor:
    """In float32; autograd casts it to the bias's dtype."""
    return dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32)
