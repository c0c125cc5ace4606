"""DoRA's gain for each output: its magnitude over the norm of its row of W + scaling B A.

As in peft, the norm is a constant to autograd.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.alignment import ready_weight
from safeq.backends.decoding import decode
from safeq.backends.dispatch import dispatcher
from safeq.backends.specs import Math
from safeq.ops import registered
from safeq.ops.checks import require_factors, require_magnitude
from safeq.ops.dora_plans import Gains
from safeq.ops.gradients import ready_adapter
from safeq.ops.linear import resolve
from safeq.ops.planning import RowNorms, plan_for
from safeq.ops.watching import transformed, watched
from safeq.weights import QuantizedWeight

# Set by a caller that knows for how long the adapters stay as they are, and answers for `gains`.
holder: contextvars.ContextVar[Callable[[QuantizedWeight, Adapter, Math], Tensor] | None]
holder = contextvars.ContextVar("holder", default=None)


def _launch(weight: QuantizedWeight, adapter: Adapter, math: Math) -> Tensor:
    request = RowNorms(adapter.A.device, weight.format, math, len(adapter.A), adapter.A.dtype)
    plan: Gains = dispatcher.plans.get(request) or plan_for(request)
    return plan.of(ready_weight(weight), ready_adapter(adapter))


@torch.library.custom_op("safeq::norms", mutates_args=(), schema=f"({registered.SHARED}) -> Tensor")
def _registered_norms(*shared: Any) -> Tensor:
    weight, adapter, math, *_ = registered.unflatten(shared)
    assert adapter is not None
    return _launch(weight, adapter, math).clone()  # a compiler may write to it


@_registered_norms.register_fake
def _allocate(A: Tensor, B: Tensor, *shared: Any) -> Tensor:
    return B.new_empty(B.shape[0], dtype=torch.float32)


def gains(weight: QuantizedWeight, adapter: Adapter, math: Math) -> Tensor:
    """In float32. The adapter's dropout does not count."""
    magnitude, n, device = adapter.magnitude, weight.format.out_features, weight.data.device
    assert magnitude is not None
    require_factors(adapter, n, weight.format.in_features, device)
    require_magnitude(adapter, n, device)
    differentiates = magnitude.requires_grad and torch.is_grad_enabled()
    if not (torch.compiler.is_compiling() or differentiates) and (held := holder.get()):
        return held(weight, adapter, math)
    if type(adapter.scaling) is not float or adapter.A.dtype != adapter.B.dtype:
        adapter = resolve(adapter._replace(dropout=0.0), magnitude)._replace(magnitude=magnitude)
    in_sight = watched(adapter.A, adapter.B, magnitude)
    if not (in_sight or differentiates) and magnitude.is_contiguous():
        return _launch(weight, adapter, math)

    A, B, scaling = adapter.A.detach(), adapter.B.detach(), adapter.scaling
    if not in_sight:
        return magnitude / _launch(weight, Adapter(A, B, scaling), math)
    if transformed():
        dense = decode(weight, weight.format.dtype).float() + scaling * (B.float() @ A.float())
        return magnitude / torch.linalg.vector_norm(dense, dim=1)
    operands = registered.flatten(weight, Adapter(A, B, scaling), math)
    return magnitude / _registered_norms(*operands)


def is_plain_step(x: Tensor, bias: Tensor | None, adapter: Adapter) -> bool:
    """Whether `linear` can apply the gains of this call for the next token, which is quicker."""
    A, B, magnitude = adapter.A, adapter.B, adapter.magnitude
    if torch.is_grad_enabled() or torch.is_autocast_enabled() or watched(x, bias, A, B, magnitude):
        return False
    resolved = not adapter.dropout and type(adapter.scaling) is float and A.dtype == B.dtype
    return resolved and holder.get() is None and magnitude.is_contiguous()  # type: ignore[union-attr]
