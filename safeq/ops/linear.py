"""The differentiable operation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from safeq.adapter import Adapter
from safeq.dropout import draw_seed
from safeq.ops import call, registered
from safeq.ops.passes import Wanted
from safeq.ops.precision import FLOATS, dtypes_of
from safeq.weights import QuantizedWeight

_PLAIN = (Tensor, torch.nn.Parameter)


class _SaveAndAllocate(torch.autograd.Function):
    """Leaves the product to its caller, so that a checkpoint's recomputation can stop before it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, A: Tensor | None, B: Tensor | None,
        rest: tuple[QuantizedWeight, Tensor | None, call.Settings, torch.dtype],
    ) -> Tensor:  # fmt: skip
        weight, seed, settings, dtype = rest
        _, _, wants_a, wants_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(
            x if wants_a or wants_b else None, A, B, seed, weight.data, weight.scales
        )
        # The tables are the weight's own copy, which no offloading or sharding takes away.
        ctx.constants = weight.format, weight.tables, x.dtype, settings
        return x.new_empty(*x.shape[:-1], weight.format.out_features, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, A, B, seed, data, scales = ctx.saved_tensors
        form, tables, x_dtype, settings = ctx.constants
        wants_x, wants_bias, wants_a, wants_b, _ = ctx.needs_input_grad
        weight = QuantizedWeight(form, data, scales, tables)
        dx, dA, dB = call.backward(
            dy, x, x_dtype, weight, A, B, seed, settings, Wanted(wants_x, wants_a, wants_b)
        )
        return dx, call.bias_gradient(dy) if wants_bias else None, dA, dB, None


# `Function.apply` is this, after some Python for torch.func, whose calls never come here.
_save_and_allocate = super(torch.autograd.Function, _SaveAndAllocate).apply  # type: ignore[misc]


def _refuse(name: str, t: Tensor, shape: str, device: torch.device) -> Exception:
    if not isinstance(t, Tensor):
        return TypeError(f"{name} is a {type(t).__name__}, not a tensor")
    if t.dtype not in FLOATS:
        return TypeError(f"{name} is {t.dtype}; safeq takes bfloat16, float16 or float32")
    if t.device != device:
        return ValueError(f"{name} is on {t.device}, but the quantized weight is on {device}")
    return ValueError(f"{name} has shape {list(t.shape)}, but the quantized weight needs {shape}")


def linear(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    adapter: Adapter | None,
    compute_dtype: torch.dtype | None,
) -> Tensor:
    """`x @ W.T + bias` plus the adapter's term, under peft's dtype and autocast rules."""
    # Kernels take addresses, so whatever is not checked here is not checked at all.
    form, device, shape, x_dtype = weight.format, weight.data.device, x.shape, x.dtype
    n, k = form.out_features, form.in_features
    if not shape or shape[-1] != k or x_dtype not in FLOATS or x.device != device:
        raise _refuse("the input", x, f"[..., {k}]", device)
    if compute_dtype is not None and compute_dtype not in FLOATS:
        raise TypeError(
            f"the compute dtype is {compute_dtype}; safeq takes bfloat16, float16 or float32"
        )
    needs_grad, plain = x.requires_grad, type(x) in _PLAIN
    if bias is not None:
        if bias.shape != (n,) or bias.dtype not in FLOATS or bias.device != device:
            raise _refuse("the bias", bias, f"[{n}]", device)
        needs_grad, plain = needs_grad or bias.requires_grad, plain and type(bias) in _PLAIN

    A = B = seed = factor_dtype = None
    scaling = dropout = 0.0
    if adapter is not None:
        A, B, scaling, dropout = adapter
        a_shape, factor_dtype = A.shape, A.dtype
        if (
            len(a_shape) != 2
            or a_shape[1] != k
            or not a_shape[0]
            or factor_dtype not in FLOATS
            or A.device != device
        ):
            raise _refuse("A", A, f"[rank, {k}]", device)
        if B.shape != (n, a_shape[0]) or B.dtype not in FLOATS or B.device != device:
            raise _refuse("B", B, f"[{n}, {a_shape[0]}]", device)
        if B.dtype != factor_dtype:
            A, B, factor_dtype = A.float(), B.float(), torch.float32
        if dropout:
            if not 0 < dropout <= 1:
                raise ValueError(f"dropout is {dropout}, but must be between 0 and 1")
            seed = draw_seed(device)
        needs_grad = needs_grad or A.requires_grad or B.requires_grad
        plain = plain and type(A) in _PLAIN and type(B) in _PLAIN

    math, dtype = dtypes_of(
        x_dtype, compute_dtype, factor_dtype, "cuda" if x.is_cuda else device.type
    )
    settings = call.Settings(math, float(scaling), dropout)
    compiling = torch.compiler.is_compiling()
    if not compiling and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    ):
        return call.in_plain_operations(x, weight, bias, A, B, seed, settings).to(dtype)
    # Whatever watches operators would not see a kernel fill the output.
    if compiling or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or not plain:
        return registered.linear(x, bias, dtype, *registered.flatten(weight, A, B, seed, settings))
    if needs_grad and torch.is_grad_enabled():
        y = _save_and_allocate(x, bias, A, B, (weight, seed, settings, dtype))
    else:
        y = torch.empty(*shape[:-1], n, dtype=dtype, device=device)
    call.forward(y, x, weight, bias, A, B, seed, settings)
    return y
