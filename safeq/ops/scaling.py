"""A differentiable float32 gain for each output."""

from typing import Any

import torch
from torch import Tensor

from safeq.backends.alignment import ready
from safeq.backends.dispatch import dispatcher
from safeq.ops.checks import require
from safeq.ops.gradients import bias_gradient
from safeq.ops.planning import Rows, plan_for
from safeq.ops.watching import watched
from safeq.private import torch as private


def _scaled(z: Tensor, gains: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(z, dtype=dtype)
    request = Rows("scale", z.device, z.shape[-1], z.dtype, dtype)
    (dispatcher.plans.get(request) or plan_for(request)).launch(out, z, gains, bias)
    return out


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, gains: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(z if ctx.needs_input_grad[1] else None, gains)
        return _scaled(z, gains, bias, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        z, gains = ctx.saved_tensors
        if z is None or torch.is_grad_enabled() or private.is_batched_gradient(dy) or watched(dy):
            dz, dgains = dy * gains, None if z is None else bias_gradient(dy.float() * z)
        else:
            request = Rows("scale_back", z.device, z.shape[-1], dy.dtype, z.dtype)
            kernel = dispatcher.plans.get(request) or plan_for(request)
            dz, dgains = kernel.launch(ready(dy), ready(z), ready(gains))
        return dz, dgains, bias_gradient(dy) if ctx.needs_input_grad[2] else None, None


def scale(z: Tensor, gains: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """z * gains + bias, computed in float32 and rounded once to that dtype."""
    shape, device = z.shape[-1:], z.device
    if gains.shape != shape or gains.dtype != torch.float32 or gains.device != device:
        require("the gains", gains, shape, device)
        gains = gains.float()
    if bias is not None:
        require("the bias", bias, shape, device)
    if watched(z, gains, bias) or not z.numel():
        return (z * gains if bias is None else torch.addcmul(bias, z, gains)).to(dtype)
    z, gains, bias = z.contiguous(), gains.contiguous(), None if bias is None else bias.contiguous()
    if torch.is_grad_enabled():
        return _Scale.apply(z, gains, bias, dtype)
    return _scaled(z, gains, bias, dtype)
