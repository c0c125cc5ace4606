"""A layer's differentiable operation."""

from typing import Any

import torch
from torch import Tensor

from safeq.backends import dropout
from safeq.backends.adapter import Adapter, with_biases
from safeq.backends.device import tracer
from safeq.backends.dispatch import dispatcher
from safeq.backends.launch import Epilogue, Launch, Segment, ready_adapter
from safeq.backends.specs import ComputeDtypes
from safeq.ops import custom_ops
from safeq.ops.backward import (
    Wanted,
    bias_gradient,
    gradients,
    gradients_in_torch,
    output_in_torch,
    project,
)
from safeq.ops.checks import FLOATS, dtypes_of, refuse, refuse_compute_dtype
from safeq.ops.planning import run_matmul
from safeq.options import Matmul
from safeq.private import torch as private
from safeq.weights import QuantizedWeight


class _SaveAndAllocate(torch.autograd.Function):
    """Leaves the matmul to its caller, so that a checkpoint's recomputation can stop before it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, A: Tensor | None, B: Tensor | None,
        rest: tuple[
            QuantizedWeight, Adapter | None, Tensor | None, ComputeDtypes, torch.dtype, bool
        ],
    ) -> Tensor:  # fmt: skip
        weight, adapter, xa, dtypes, dtype, ctx.in_int8 = rest
        _, _, wants_a, wants_b, _ = ctx.needs_input_grad
        drawn = adapter.mask.drawn if adapter and adapter.mask else None
        ctx.save_for_backward(
            x if wants_a or wants_b else None, A, B, drawn, xa, weight.data, weight.scales
        )
        # No offloading or sharding takes the tables away.
        ctx.weight = weight.format, weight.tables
        ctx.adapter = adapter and (adapter.scaling, adapter.dropout)
        ctx.call = x.shape, x.dtype, dtypes
        return x.new_empty(*x.shape[:-1], weight.format.out_features, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, A, B, drawn, xa, data, scales = ctx.saved_tensors
        (form, tables), (x_shape, x_dtype, dtypes) = ctx.weight, ctx.call
        wants_x, wants_bias, wants_a, wants_b, _ = ctx.needs_input_grad
        weight = QuantizedWeight.trusted(form, data, scales, tables)
        adapter = ctx.adapter and Adapter.saved(A, B, drawn, *ctx.adapter)
        wanted = Wanted(wants_x, wants_a, wants_b)
        operands = dy, x, x_shape, x_dtype, weight, adapter, dtypes, wanted
        if torch.is_grad_enabled() or private.is_batched_gradient(dy):
            dx, dA, dB = gradients_in_torch(*operands)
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

    An adapter may have a magnitude only where `dora.fuses_dora_scale` says so.
    """
    # The checks are spelled out, since each Python call here costs a short batch a few percent.
    form, device, shape, x_dtype = weight.format, weight.data.device, x.shape, x.dtype
    n, k = form.out_features, form.in_features
    if not shape or shape[-1] != k or x_dtype not in FLOATS or x.device != device:
        raise refuse("the input", x, f"[..., {k}]", device)
    if compute_dtype is not None and compute_dtype not in FLOATS:
        raise refuse_compute_dtype(compute_dtype)
    needs_grad = x.requires_grad

    A = B = factor_dtype = None
    epilogue: Epilogue | None = None
    if adapter is not None:
        A, B = adapter.A, adapter.B
        a_shape, factor_dtype, b_dtype = A.shape, A.dtype, B.dtype
        fits = len(a_shape) == 2 and a_shape[1] == k and a_shape[0]
        if not fits or factor_dtype not in FLOATS or A.device != device:
            raise refuse("A", A, f"[rank, {k}]", device)
        if B.shape != (n, a_shape[0]) or b_dtype not in FLOATS or B.device != device:
            raise refuse("B", B, f"[{n}, {a_shape[0]}]", device)
        if adapter.bias is not None:
            bias = with_biases(bias, [adapter])
        if adapter.dropout or type(adapter.scaling) is not float or factor_dtype != b_dtype:
            adapter = resolve(adapter, x)
            A, B, factor_dtype = adapter.A, adapter.B, adapter.A.dtype
        needs_grad = needs_grad or A.requires_grad or B.requires_grad
        epilogue = None if adapter.magnitude is None else "dora_scale"
    if bias is not None:
        if bias.shape != (n,) or bias.dtype not in FLOATS or bias.device != device:
            raise refuse("the bias", bias, f"[{n}]", device)
        needs_grad = needs_grad or bias.requires_grad

    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else device.type  # the last is slow
    dtypes, dtype = dtypes_of(x_dtype, compute_dtype, factor_dtype, device_type)
    dtype, traced = out_dtype or dtype, tracer(x, A, B, bias)
    if traced == "transform":
        return output_in_torch(x, weight, bias, adapter, dtypes).to(dtype)
    if traced:
        return custom_ops.linear(
            x, bias, dtype, *custom_ops.flatten(weight, adapter, dtypes, matmul=matmul)
        )
    xa = None
    if needs_grad and torch.is_grad_enabled():
        # Under a mask it takes a kernel of its own anyway, which the backward pass is then spared.
        if adapter is not None and adapter.mask and x.numel():
            xa = project(x, True, ready_adapter(adapter), dtypes, None)
        y = _save_and_allocate(
            x, bias, A, B, (weight, adapter, xa, dtypes, dtype, matmul is not None)
        )
    else:
        y = x.new_empty(*shape[:-1], n, dtype=dtype)
    if y.numel():
        # As their constructors do, without the Python call in each.
        segment = tuple.__new__(Segment, (y, weight, bias, adapter, xa))
        launch = tuple.__new__(Launch, (x, (segment,), None, epilogue))
        run_matmul(launch, dtypes, False, matmul == "int8")
    return y
