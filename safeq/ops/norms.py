"""DoRA's gain for each output: its magnitude over the norm of its row of W + scaling B A.

As in peft, the norm is a constant to autograd, and W is rounded to the dtype it was quantized from.
"""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.alignment import ALIGNMENT, ready, ready_weight
from safeq.backends.decoding import decode
from safeq.backends.dispatch import Kernel, dispatcher
from safeq.backends.interface import Norms
from safeq.backends.specs import Math, WeightSpec
from safeq.ops import registered
from safeq.ops.checks import refuse, require_factors
from safeq.ops.kept_norms import kept
from safeq.ops.linear import resolve
from safeq.ops.planning import Kernels, plan_for
from safeq.ops.precision import FLOATS
from safeq.ops.watching import transformed, watched
from safeq.weights import Format, QuantizedWeight

# Set by a caller that knows for how long the adapters stay as they are, and answers for `gains`.
holder: contextvars.ContextVar[Callable[[QuantizedWeight, Adapter, Math], Tensor] | None]
holder = contextvars.ContextVar("holder", default=None)


@dataclass(frozen=True, slots=True)
class _Plan:
    norms: Kernel[Norms]

    def run(self, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        """The gains, or for an adapter without its magnitude, the norms."""
        norms = self.norms.launch(ready_weight(weight), adapter)
        return norms if adapter.magnitude is None else adapter.magnitude.detach() / norms


class RowNorms(NamedTuple):
    """Asks for the kernel, which is the same for any number of rows."""

    device: torch.device
    format: Format
    math: Math
    rank: int
    factor_dtype: torch.dtype
    rows: int = 1

    def build(self, kernels: Kernels) -> _Plan:
        profile = dispatcher.profile(self.device)
        math = self.math.on(profile)._replace(decoded=self.format.dtype)
        return _Plan(
            kernels(WeightSpec("norms", profile, self.format, math, self.rank, self.factor_dtype))
        )


def _launch(weight: QuantizedWeight, adapter: Adapter, math: Math, next_token: bool) -> Tensor:
    A, B = adapter.A, adapter.B
    if not (A.is_contiguous() and B.is_contiguous()) or (A.data_ptr() | B.data_ptr()) % ALIGNMENT:
        adapter = adapter._replace(A=ready(A), B=ready(B))
    request = RowNorms(A.device, weight.format, math, A.shape[0], A.dtype)
    plan: _Plan = dispatcher.plans.get(request) or plan_for(request)
    if plan.norms.backend == "cpu":
        return kept(plan.run, weight, adapter, request, next_token)
    return plan.run(weight, adapter)


@torch.library.custom_op(
    "safeq::norms", mutates_args=(), schema=f"(bool next_token, {registered.SHARED}) -> Tensor"
)
def _registered_norms(next_token: bool, *shared: Any) -> Tensor:
    weight, adapter, math, *_ = registered.unflatten(shared)
    assert adapter is not None
    return _launch(weight, adapter, math, next_token).clone()  # a compiler may write to it


@_registered_norms.register_fake
def _allocate(next_token: bool, A: Tensor, B: Tensor, *shared: Any) -> Tensor:
    return B.new_empty(B.shape[0], dtype=torch.float32)


def gains(weight: QuantizedWeight, adapter: Adapter, math: Math, next_token: bool) -> Tensor:
    """In float32. The adapter's dropout does not count.

    `next_token` says that the call has one row for each of a few sequences.
    """
    magnitude, n, device = adapter.magnitude, weight.format.out_features, weight.data.device
    assert magnitude is not None
    require_factors(adapter, n, weight.format.in_features, device)
    if magnitude.shape != (n,) or magnitude.dtype not in FLOATS or magnitude.device != device:
        raise refuse("DoRA's magnitude", magnitude, f"[{n}]", device)
    differentiates = magnitude.requires_grad and torch.is_grad_enabled()
    if not (torch.compiler.is_compiling() or differentiates) and (held := holder.get()):
        return held(weight, adapter, math)
    if type(adapter.scaling) is not float or adapter.A.dtype != adapter.B.dtype:
        adapter = resolve(adapter._replace(dropout=0.0), magnitude)._replace(magnitude=magnitude)
    in_sight = watched(adapter.A, adapter.B, magnitude)
    if not (in_sight or differentiates) and magnitude.is_contiguous():
        return _launch(weight, adapter, math, next_token)

    A, B, scaling = adapter.A.detach(), adapter.B.detach(), adapter.scaling
    if not in_sight:
        return magnitude / _launch(weight, Adapter(A, B, scaling), math, next_token)
    if transformed():
        dense = decode(weight, weight.format.dtype).float() + scaling * (B.float() @ A.float())
        return magnitude / torch.linalg.vector_norm(dense, dim=1)
    operands = registered.flatten(weight, Adapter(A, B, scaling), math)
    return magnitude / _registered_norms(next_token, *operands)
