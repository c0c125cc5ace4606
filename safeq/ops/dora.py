"""DoRA's scale for each output, and the differentiable operation that applies it.

The scale is the magnitude over the norm of each row of W + scaling B A. As in peft, the norm is a
constant to autograd.
"""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.device import tracer
from safeq.backends.dispatch import dispatcher
from safeq.backends.launch import ready, ready_adapter, ready_weight
from safeq.backends.specs import ComputeDtypes
from safeq.backends.specs.dora import ScaleSpec, norms_spec
from safeq.ops import custom_ops
from safeq.ops.backward import bias_gradient
from safeq.ops.checks import require, require_factors, require_magnitude
from safeq.ops.linear import resolve
from safeq.ops.plans import DoraScale
from safeq.private import torch as private
from safeq.weights import QuantizedWeight
from safeq.weights import dequantize as dequantize_in_torch

# Set by a caller that knows for how long the adapters stay as they are, and then gives the scales.
holder: contextvars.ContextVar[Callable[[QuantizedWeight, Adapter, ComputeDtypes], Tensor] | None]
holder = contextvars.ContextVar("holder", default=None)


def _compute(weight: QuantizedWeight, adapter: Adapter, dtypes: ComputeDtypes) -> Tensor:
    A = adapter.A
    spec = norms_spec(dispatcher.profile(A.device), weight.format, dtypes, len(A), A.dtype)
    plan: DoraScale = dispatcher.plans.get(spec) or dispatcher.remember(
        spec, A.device, partial(DoraScale.build, spec, dispatcher.kernel)
    )
    return plan.of(ready_weight(weight), ready_adapter(adapter))


@torch.library.custom_op("safeq::norms", mutates_args=(), schema=f"({custom_ops.SHARED}) -> Tensor")
def _norms_operator(*shared: Any) -> Tensor:
    weight, adapter, dtypes, *_ = custom_ops.unflatten(shared)
    assert adapter is not None
    return _compute(weight, adapter, dtypes).clone()  # a compiler may write to it


@_norms_operator.register_fake
def _allocate(A: Tensor, B: Tensor, *shared: Any) -> Tensor:
    return B.new_empty(B.shape[0], dtype=torch.float32)


def dora_scale(weight: QuantizedWeight, adapter: Adapter, dtypes: ComputeDtypes) -> Tensor:
    """In float32. The adapter's dropout does not count."""
    magnitude, n, device = adapter.magnitude, weight.format.out_features, weight.data.device
    assert magnitude is not None
    require_factors(adapter, n, weight.format.in_features, device)
    require_magnitude(adapter, n, device)
    differentiates = magnitude.requires_grad and torch.is_grad_enabled()
    if not (torch.compiler.is_compiling() or differentiates) and (held := holder.get()):
        return held(weight, adapter, dtypes)
    if type(adapter.scaling) is not float or adapter.A.dtype != adapter.B.dtype:
        adapter = resolve(adapter._replace(dropout=0.0), magnitude)._replace(magnitude=magnitude)
    traced = tracer(adapter.A, adapter.B, magnitude)
    if not (traced or differentiates) and magnitude.is_contiguous():
        return _compute(weight, adapter, dtypes)

    A, B, scaling = adapter.A.detach(), adapter.B.detach(), adapter.scaling
    if not traced:
        return magnitude / _compute(weight, Adapter(A, B, scaling), dtypes)
    if traced == "transform":
        dense = dequantize_in_torch(weight, weight.format.dtype).float()
        dense = dense + scaling * (B.float() @ A.float())
        return magnitude / torch.linalg.vector_norm(dense, dim=1)
    operands = custom_ops.flatten(weight, Adapter(A, B, scaling), dtypes)
    return magnitude / _norms_operator(*operands)


def fuses_dora_scale(x: Tensor, bias: Tensor | None, adapter: Adapter) -> bool:
    """Whether `linear` can apply the scale as its epilogue, which is quicker."""
    A, B, magnitude = adapter.A, adapter.B, adapter.magnitude
    if torch.is_grad_enabled() or torch.is_autocast_enabled() or tracer(x, bias, A, B, magnitude):
        return False
    resolved = not adapter.dropout and type(adapter.scaling) is float and A.dtype == B.dtype
    return resolved and holder.get() is None and magnitude.is_contiguous()  # type: ignore[union-attr]


def _scaled(z: Tensor, factors: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out, profile = torch.empty_like(z, dtype=dtype), dispatcher.profile(z.device)
    bias_dtype = None if bias is None else bias.dtype
    spec = ScaleSpec("scale", profile, z.shape[-1], z.dtype, dtype, bias_dtype)
    dispatcher.kernel(spec).run(
        out, ready(z), ready(factors), None if bias is None else ready(bias)
    )
    return out


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, factors: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(z if ctx.needs_input_grad[1] else None, factors)
        return _scaled(z, factors, bias, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        z, factors = ctx.saved_tensors
        if z is None or torch.is_grad_enabled() or private.is_batched_gradient(dy) or tracer(dy):
            dz, dscale = dy * factors, None if z is None else bias_gradient(dy.float() * z)
        else:
            profile = dispatcher.profile(z.device)
            spec = ScaleSpec("scale_back", profile, z.shape[-1], z.dtype, dy.dtype)
            dz, dscale = dispatcher.kernel(spec).run(ready(dy), ready(z), ready(factors))
        return dz, dscale, bias_gradient(dy) if ctx.needs_input_grad[2] else None, None


def scale(z: Tensor, factors: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """z * factors + bias, computed in float32 and rounded once to that dtype."""
    shape, device = z.shape[-1:], z.device
    if factors.shape != shape or factors.dtype != torch.float32 or factors.device != device:
        require("DoRA's scale", factors, shape, device)
        factors = factors.float()
    if bias is not None:
        require("the bias", bias, shape, device)
    if tracer(z, factors, bias) or not z.numel():
        return (z * factors if bias is None else torch.addcmul(bias, z, factors)).to(dtype)
    z = z.contiguous()
    if torch.is_grad_enabled():
        return _Scale.apply(z, factors, bias, dtype)
    return _scaled(z, factors, bias, dtype)
