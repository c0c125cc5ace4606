"""The differentiable operation."""

from typing import Any

import torch
from torch import Tensor

from safeq import dropout
from safeq.adapter import Adapter, with_biases
from safeq.backends.dispatch import dispatcher
from safeq.backends.specs import Math
from safeq.ops import plain, registered
from safeq.ops.checks import refuse, refuse_compute_dtype
from safeq.ops.gradients import Wanted, bias_gradient, gradients, project, ready_adapter
from safeq.ops.planning import multiply
from safeq.ops.precision import FLOATS, dtypes_of
from safeq.ops.racing import Matmul
from safeq.private import torch as private
from safeq.weights import QuantizedWeight

PLAIN = (Tensor, torch.nn.Parameter)


class _SaveAndAllocate(torch.autograd.Function):
    """Leaves the product to its caller, so that a checkpoint's recomputation can stop before it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, A: Tensor | None, B: Tensor | None,
        rest: tuple[QuantizedWeight, Adapter | None, Tensor | None, Math, torch.dtype, bool],
    ) -> Tensor:  # fmt: skip
        weight, adapter, xa, math, dtype, ctx.in_int8 = rest
        _, _, wants_a, wants_b, _ = ctx.needs_input_grad
        drawn = adapter.mask.drawn if adapter and adapter.mask else None
        ctx.save_for_backward(
            x if wants_a or wants_b else None, A, B, drawn, xa, weight.data, weight.scales
        )
        # No offloading or sharding takes the tables away.
        ctx.weight = weight.format, weight.tables
        ctx.adapter = adapter and (adapter.scaling, adapter.dropout)
        ctx.call = x.shape, x.dtype, math
        return x.new_empty(*x.shape[:-1], weight.format.out_features, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, A, B, drawn, xa, data, scales = ctx.saved_tensors
        (form, tables), (x_shape, x_dtype, math) = ctx.weight, ctx.call
        wants_x, wants_bias, wants_a, wants_b, _ = ctx.needs_input_grad
        weight = QuantizedWeight.trusted(form, data, scales, tables)
        adapter = ctx.adapter and Adapter.saved(A, B, drawn, *ctx.adapter)
        operands = dy, x, x_shape, x_dtype, weight, adapter, math, Wanted(wants_x, wants_a, wants_b)
        if torch.is_grad_enabled() or private.is_batched_gradient(dy):
            dx, dA, dB = plain.gradients(*operands)
        else:
            dx, dA, dB = gradients(*operands, xa=xa, in_int8=ctx.in_int8)
        return dx, bias_gradient(dy) if wants_bias else None, dA, dB, None


# `Function.apply` is this, after some Python for torch.func, whose calls never come here.
_save_and_allocate = super(torch.autograd.Function, _SaveAndAllocate).apply  # type: ignore[misc]


@torch.compiler.assume_constant_result
def _mask_kind(device: torch.device) -> dropout.MaskKind:
    return dispatcher.mask_kind(device)


def resolve(adapter: Adapter, x: Tensor) -> Adapter:
    """The adapter as kernels take it, but for its bias."""
    A, B, scaling, probability = adapter.A, adapter.B, adapter.scaling, adapter.dropout
    if isinstance(scaling, Tensor):  # reading it would synchronize and cut off its gradient
        B, scaling = B * scaling, 1.0
    if A.dtype != B.dtype:
        A, B = A.float(), B.float()
    if not probability:
        return Adapter(A, B, float(scaling))
    if not 0 < probability <= 1:
        raise ValueError(f"dropout is {probability}, but must be between 0 and 1")
    scaling = scaling / (1 - probability) if probability < 1 else 0.0
    mask = adapter.mask
    drawn = dropout.draw(x, probability, _mask_kind(x.device)) if mask is None else mask.drawn
    return Adapter.saved(A, B, drawn, scaling, probability)


def linear(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    adapter: Adapter | None,
    compute_dtype: torch.dtype | None,
    matmul: Matmul | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ W.T + bias` plus the adapter's term, under peft's dtype and autocast rules.

    An adapter may have a magnitude only where `norms.is_plain_step` says so.
    """
    # The checks are spelled out, since each Python call here costs a short batch a few percent.
    form, device, shape, x_dtype = weight.format, weight.data.device, x.shape, x.dtype
    n, k = form.out_features, form.in_features
    if not shape or shape[-1] != k or x_dtype not in FLOATS or x.device != device:
        raise refuse("the input", x, f"[..., {k}]", device)
    if compute_dtype is not None and compute_dtype not in FLOATS:
        raise refuse_compute_dtype(compute_dtype)
    needs_grad, unwrapped = x.requires_grad, type(x) in PLAIN

    A = B = factor_dtype = None
    if adapter is not None:
        A, B, a_shape = adapter.A, adapter.B, adapter.A.shape
        fits = len(a_shape) == 2 and a_shape[1] == k and a_shape[0]
        if not fits or A.dtype not in FLOATS or A.device != device:
            raise refuse("A", A, f"[rank, {k}]", device)
        if B.shape != (n, a_shape[0]) or B.dtype not in FLOATS or B.device != device:
            raise refuse("B", B, f"[{n}, {a_shape[0]}]", device)
        if adapter.bias is not None:
            bias = with_biases(bias, [adapter])
        if adapter.dropout or type(adapter.scaling) is not float or A.dtype != B.dtype:
            adapter = resolve(adapter, x)
            A, B = adapter.A, adapter.B
        factor_dtype = A.dtype
        needs_grad = needs_grad or A.requires_grad or B.requires_grad
        unwrapped = unwrapped and type(A) in PLAIN and type(B) in PLAIN
    if bias is not None:
        if bias.shape != (n,) or bias.dtype not in FLOATS or bias.device != device:
            raise refuse("the bias", bias, f"[{n}]", device)
        needs_grad, unwrapped = needs_grad or bias.requires_grad, unwrapped and type(bias) in PLAIN

    device_type = "cuda" if x.is_cuda else device.type  # the former is quicker to ask
    math, dtype = dtypes_of(x_dtype, compute_dtype, factor_dtype, device_type)
    dtype, compiling = out_dtype or dtype, torch.compiler.is_compiling()
    if not compiling and (private.transforms_active() or private.forward_ad_level() >= 0):
        return plain.output(x, weight, bias, adapter, math).to(dtype)
    # Whatever watches operators would not see a kernel fill the output.
    if compiling or private.dispatch_modes() or private.jit_tracing() or not unwrapped:
        return registered.linear(
            x, bias, dtype, *registered.flatten(weight, adapter, math, matmul=matmul)
        )
    xa = None
    if needs_grad and torch.is_grad_enabled():
        # Under a mask it takes a kernel of its own anyway, which the backward pass is then spared.
        if adapter is not None and adapter.mask and x.numel():
            xa = project(x, True, ready_adapter(adapter), math, None)
        y = _save_and_allocate(
            x, bias, A, B, (weight, adapter, xa, math, dtype, matmul is not None)
        )
    else:
        y = torch.empty(*shape[:-1], n, dtype=dtype, device=device)
    if y.numel():
        multiply(y, x, weight, bias, adapter, xa, None, math, False, matmul == "int8")
    return y
