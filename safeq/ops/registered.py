"""The layer as registered operators, for torch.compile and for modes that watch operators.

Eager calls go around these, which would cost them about 40 µs each.
"""

from typing import Any

import torch
from torch import Tensor

from safeq.backends.specs import Math
from safeq.ops import call
from safeq.ops.passes import Wanted
from safeq.weights import Format, QuantizedWeight

# What both operators end with: the weight, the adapter, then `Format` and `call.Settings`.
_SHARED = (
    "Tensor data, Tensor scales, Tensor? tables, Tensor? A, Tensor? B, Tensor? seed, "
    "str kind, SymInt out_features, SymInt in_features, ScalarType state_dtype, SymInt blocksize, "
    "SymInt nested_blocksize, str layout, ScalarType compute, ScalarType adapter, "
    "float scaling, float dropout"
)
_TENSORS = 6


def flatten(
    weight: QuantizedWeight,
    A: Tensor | None,
    B: Tensor | None,
    seed: Tensor | None,
    settings: call.Settings,
) -> tuple[Any, ...]:
    tensors = weight.data, weight.scales, weight.tables, A, B, seed
    return *tensors, *weight.format, *settings.math, settings.scaling, settings.dropout


def _unflatten(shared: tuple[Any, ...]) -> tuple[Any, ...]:
    data, scales, tables, A, B, seed, *form, compute, adapter, scaling, dropout = shared
    weight = QuantizedWeight(Format(*form), data, scales, tables)
    return weight, A, B, seed, call.Settings(Math(compute, adapter), scaling, dropout)


def _allocate(x: Tensor, bias: Tensor | None, dtype: torch.dtype, *shared: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], _unflatten(shared)[0].format.out_features), dtype=dtype)


@torch.library.custom_op(
    "safeq::linear",
    mutates_args=(),
    schema=f"(Tensor x, Tensor? bias, ScalarType dtype, {_SHARED}) -> Tensor",
)
def linear(x: Tensor, bias: Tensor | None, dtype: torch.dtype, *shared: Any) -> Tensor:
    y = _allocate(x, bias, dtype, *shared)
    weight, *rest = _unflatten(shared)
    call.forward(y, x, weight, bias, *rest)
    return y


@torch.library.custom_op(
    "safeq::linear_backward", mutates_args=(),
    schema=f"(Tensor dy, Tensor? x, ScalarType x_dtype, bool[] wanted, {_SHARED}) -> Tensor[]",
)  # fmt: skip
def linear_backward(
    dy: Tensor, x: Tensor | None, x_dtype: torch.dtype, wanted: list[bool], *shared: Any
) -> list[Tensor]:
    """The wanted ones of dX, dA and dB."""
    weight, A, B, seed, settings = _unflatten(shared)
    with torch.no_grad():
        results = call.backward(dy, x, x_dtype, weight, A, B, seed, settings, Wanted(*wanted))
    return [result for result in results if result is not None]


def _allocate_gradients(
    dy: Tensor, x: Tensor | None, x_dtype: torch.dtype, wanted: list[bool], *shared: Any
) -> list[Tensor]:
    weight, A, B, *_ = _unflatten(shared)
    dx = dy.new_empty((*dy.shape[:-1], weight.format.in_features), dtype=x_dtype)
    return [
        like.new_empty(like.shape) for like, want in zip((dx, A, B), wanted, strict=True) if want
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, _, *shared = inputs
    ctx.wanted = [t is not None and t.requires_grad for t in (x, shared[3], shared[4])]
    ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
    ctx.x_dtype, ctx.constants = x.dtype, shared[_TENSORS:]
    ctx.save_for_backward(x if any(ctx.wanted[1:]) else None, *shared[:_TENSORS])


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, *tensors = ctx.saved_tensors
    results = iter(
        linear_backward(dy, x, ctx.x_dtype, ctx.wanted, *tensors, *ctx.constants)
        if any(ctx.wanted)
        else ()
    )
    dx, dA, dB = (next(results) if want else None for want in ctx.wanted)
    dbias = call.bias_gradient(dy).to(ctx.bias_dtype) if ctx.bias_dtype else None
    return dx, dbias, None, None, None, None, dA, dB, None, *(None for _ in ctx.constants)


linear.register_fake(_allocate)
linear_backward.register_fake(_allocate_gradients)
linear.register_autograd(_differentiate, setup_context=_save)
