"""RMSNorm, the gated activation and RoPE, as differentiable operations of one kernel each.

What an operation saves for the backward pass does not depend on the kernel that ran it. So a
checkpoint's recomputation matches its forward pass even if torch stood in for one of them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from safeq.backends.dispatch import dispatcher
from safeq.backends.launch import ALIGNMENT, Activation
from safeq.backends.specs import Launcher, Spec, bind_torch
from safeq.backends.specs.attention import RopeSpec, rotated
from safeq.backends.specs.fusion import (
    GateSpec,
    Norm,
    NormSpec,
    gate_gradients,
    inverse_rms,
    norm_gradients,
)
from safeq.ops.checks import FLOATS
from safeq.private import autograd
from safeq.private import torch as private


def why_unfused(device: torch.device, backend: str = "triton") -> str | None:
    """Why the device has none of that backend's kernels."""
    return dispatcher.backends[backend].unavailable(dispatcher.profile(device), False)


def has_kernels(x: Tensor, one_token: bool) -> bool:
    """A CPU has them only for a decode step, where small operators cost more than their work."""
    if x.is_cpu:
        return one_token and not torch.is_grad_enabled() and not why_unfused(x.device, "cpu")
    return not why_unfused(x.device)


def are_plain(device: torch.device, *tensors: Any) -> bool:
    """Whether kernels can read these, and autograd alone differentiates them."""
    for t in tensors:
        is_tensor = type(t) is Tensor or type(t) is torch.nn.Parameter
        if not (is_tensor and t.dtype in FLOATS and t.device == device and t.numel()):
            return False
    return not (
        private.transforms_active() or private.forward_ad_level() >= 0 or private.jit_tracing()
    )


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For work that only a first call does, which a checkpoint's recomputation will not repeat."""
    with autograd.no_function_modes(), private.no_dispatch_modes(), torch.no_grad():
        yield


def kernel(spec: Spec) -> Launcher:
    """A dispatch mode must see all that is computed, so under one it is plain torch."""
    if not private.dispatch_modes():
        return dispatcher.kernel(spec).run
    with unobserved():
        dispatcher.kernel(spec)  # the self-test, for a capture that follows
    return bind_torch(spec)


def _needs_torch(*gradients: Tensor) -> bool:
    """For gradients of gradients, and for several at once."""
    return torch.is_grad_enabled() or any(map(private.is_batched_gradient, gradients))


# RMSNorm


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: Norm, spec: NormSpec) -> Tensor:
        y, factors = kernel(spec)(x, norm)
        ctx.save_for_backward(x, weight, factors)
        ctx.call = norm[1:], spec
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight, factors), (constants, spec) = ctx.saved_tensors, ctx.call
        norm, trained = Norm(weight, *constants), ctx.needs_input_grad[1]
        if _needs_torch(dy):
            factors = inverse_rms(x := x.float(), norm.eps)
            return *norm_gradients(dy.float(), x, factors, norm, trained), None, None
        run = kernel(spec._replace(kernel="rms_norm_back", trained=trained))
        return *run(dy.contiguous(), x.contiguous(), factors, norm), None, None


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """For contiguous tensors."""
    weight = norm.weight
    spec = NormSpec("rms_norm", dispatcher.profile(x.device), x.shape[-1], x.dtype, weight.dtype)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return _RmsNorm.apply(x, weight, norm, spec)
    return kernel(spec)(x, norm)[0]


# The gated activation


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, spec: GateSpec) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.spec = spec
        return kernel(spec)(gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        if autograd.keeps_graph():  # another pass reads them, and some pass overwrites them
            gate, up = gate.clone(), up.clone()
        if _needs_torch(dy):
            return *gate_gradients(dy.float(), gate.float(), up, ctx.spec.activation), None
        run = kernel(GateSpec("gate_back", *ctx.spec[1:]))
        return *run(dy.contiguous(), gate.contiguous(), up.contiguous()), None


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`. The backward pass overwrites both, so no one else may hold them."""
    gate, up = gate.contiguous(), up.contiguous()
    spec = GateSpec("gate", dispatcher.profile(up.device), up.shape[-1], up.dtype, activation)
    if torch.is_grad_enabled() and (gate.requires_grad or up.requires_grad):
        return _Gate.apply(gate, up, spec)
    return kernel(spec)(gate, up)


# RoPE


def is_aligned(t: Tensor) -> bool:
    """Whether attention's kernels take it as it is."""
    (batch, head, position, channel), size = t.stride(), t.shape[3]
    ragged = batch % size or head % size or position % size or t.data_ptr() % ALIGNMENT
    return channel == 1 and not ragged


def aligned(t: Tensor) -> Tensor:
    return t if is_aligned(t) else t.detach().clone(memory_format=torch.contiguous_format)


def _rotate(
    spec: RopeSpec, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    return kernel(spec)(spec.allocate(q), spec.allocate(k), aligned(q), aligned(k), cos, sin)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: RopeSpec, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.spec = spec
        return _rotate(spec, q, k, cos, sin)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (cos, sin), spec = ctx.saved_tensors, ctx.spec
        dtypes = spec.out_dtype, spec.table_dtype, spec.dtype
        sizes = spec.channels, spec.rotated, spec.table_width
        back = RopeSpec("rope_back", spec.profile, *sizes, *dtypes)
        if _needs_torch(dq, dk):
            dq, dk = (rotated(back, each.float(), cos, sin) for each in (dq, dk))
            return None, dq, dk, None, None
        return None, *_rotate(back, dq, dk, cos.contiguous(), sin.contiguous()), None, None


def rope(spec: RopeSpec, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """New tensors. The tables are `ready`, and get no gradient."""
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        return _Rope.apply(spec, q, k, cos, sin)
    return _rotate(spec, q, k, cos, sin)
