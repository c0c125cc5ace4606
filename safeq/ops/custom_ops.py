"""The matmul as custom operators: for torch.compile, modes that watch operators, and experts.

A layer's eager calls go around these, which would cost them about 40 µs each.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.launch import Groups, Launch, Segment, ready
from safeq.backends.specs import ComputeDtypes
from safeq.ops.backward import Output, bias_gradient, gradients, project
from safeq.ops.expert_plans import ready_factors
from safeq.ops.planning import run_matmul
from safeq.options import Matmul
from safeq.weights import Format, QuantizedWeight

# What both operators end with: `Operands`, flat, the tensors first.
SHARED = (
    "Tensor? A, Tensor? B, Tensor? drawn, Tensor data, Tensor scales, Tensor? tables, "
    "Tensor? experts, Tensor? order, Tensor? offsets, SymInt size, bool transposed, "
    "float scaling, float dropout, str? matmul, "
    "ScalarType input, ScalarType dequantized, ScalarType base, ScalarType adapter, "
    "str kind, SymInt out_features, SymInt in_features, ScalarType state_dtype, SymInt blocksize, "
    "SymInt nested_blocksize, str layout"
)
_TENSORS = 9


class Operands(NamedTuple):
    weight: QuantizedWeight
    adapter: Adapter | None
    dtypes: ComputeDtypes
    groups: Groups | None
    transposed: bool
    matmul: Matmul | None = None

    def output_shape(self, x: Tensor) -> tuple[int, ...]:
        form, groups = self.weight.format, self.groups
        if groups is None:
            return *x.shape[:-1], form.out_features
        width = form.in_features if self.transposed else form.out_features // groups.size
        return groups.experts.shape[0], width


def flatten(
    weight: QuantizedWeight, adapter: Adapter | None, dtypes: ComputeDtypes,
    groups: Groups | None = None, transposed: bool = False, matmul: Matmul | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    factors: tuple[Tensor | None, ...] = (None, None, None)
    routing: tuple[Tensor | int | None, ...] = (None, None, None, 0)
    scaling = dropout = 0.0
    if adapter is not None:
        factors = adapter.A, adapter.B, None if adapter.mask is None else adapter.mask.drawn
        scaling, dropout = adapter.scaling, adapter.dropout
    if groups is not None:
        routing = groups.experts, groups.order, groups.offsets, groups.size
    tensors = weight.data, weight.scales, weight.tables
    return (
        *factors,
        *tensors,
        *routing,
        transposed,
        scaling,
        dropout,
        matmul,
        *dtypes,
        *weight.format,
    )


def unflatten(shared: tuple[Any, ...]) -> Operands:
    A, B, drawn, data, scales, tables, experts, order, offsets = shared[:_TENSORS]
    size, transposed, scaling, dropout, matmul, *dtypes_and_format = shared[_TENSORS:]
    count = len(ComputeDtypes._fields)
    dtypes, form = dtypes_and_format[:count], dtypes_and_format[count:]
    return Operands(
        QuantizedWeight.trusted(Format(*form), data, scales, tables),
        None if A is None else Adapter.saved(A, B, drawn, scaling, dropout),
        ComputeDtypes(*dtypes),
        None if experts is None else Groups(size, experts, order, offsets),
        transposed,
        matmul,
    )


def output(x: Tensor, bias: Tensor | None, dtype: torch.dtype, operands: Operands) -> Tensor:
    """What the operator computes, outside autograd."""
    weight, adapter, dtypes, groups, transposed, matmul = operands
    y, xa = x.new_empty(operands.output_shape(x), dtype=dtype), None
    if y.numel():
        if transposed and adapter is not None:
            adapter = ready_factors(adapter)
            [xa] = project([ready(x)], False, [adapter], dtypes, groups)
        launch = Launch(x, (Segment(y, weight, bias, adapter, xa),), groups)
        run_matmul(launch, dtypes, transposed, matmul == "int8")
    return y


@torch.library.custom_op(
    "safeq::linear",
    mutates_args=(),
    schema=f"(Tensor x, Tensor? bias, ScalarType dtype, {SHARED}) -> Tensor",
)
def linear(x: Tensor, bias: Tensor | None, dtype: torch.dtype, *shared: Any) -> Tensor:
    return output(x, bias, dtype, unflatten(shared))


@torch.library.custom_op(
    "safeq::linear_backward",
    mutates_args=(),
    schema="(Tensor dy, Tensor? x, SymInt[] x_shape, ScalarType x_dtype, bool[] wanted, "
    f"{SHARED}) -> Tensor[]",
)
def linear_backward(
    dy: Tensor, x: Tensor | None, x_shape: list[int], x_dtype: torch.dtype, wanted: list[bool],
    *shared: Any,
) -> list[Tensor]:  # fmt: skip
    """The wanted ones of dX, dA and dB."""
    weight, adapter, dtypes, groups, transposed, matmul = unflatten(shared)
    wants_x, wants_a, wants_b = wanted
    with torch.no_grad():
        dx, factors = gradients(
            [Output(dy, weight, adapter, wants_a, wants_b)], x, tuple(x_shape), x_dtype, wants_x,
            dtypes, groups, transposed, in_int8=matmul is not None,
        )  # fmt: skip
    return [result for result in (dx, *factors) if result is not None]


def _allocate(x: Tensor, bias: Tensor | None, dtype: torch.dtype, *shared: Any) -> Tensor:
    return x.new_empty(unflatten(shared).output_shape(x), dtype=dtype)


def _allocate_gradients(
    dy: Tensor, x: Tensor | None, x_shape: list[int], x_dtype: torch.dtype, wanted: list[bool],
    *shared: Any,
) -> list[Tensor]:  # fmt: skip
    likes = dy.new_empty(x_shape, dtype=x_dtype), *shared[:2]
    return [like.new_empty(like.shape) for like, want in zip(likes, wanted, strict=True) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bias, _, *shared = inputs
    ctx.wanted = [t is not None and t.requires_grad for t in (x, *shared[:2])]
    ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
    ctx.x_shape, ctx.x_dtype, ctx.constants = x.shape, x.dtype, shared[_TENSORS:]
    ctx.save_for_backward(x if any(ctx.wanted[1:]) else None, *shared[:_TENSORS])


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, *tensors = ctx.saved_tensors
    shared = *tensors, *ctx.constants
    results = iter(
        linear_backward(dy, x, ctx.x_shape, ctx.x_dtype, ctx.wanted, *shared)
        if any(ctx.wanted)
        else ()
    )
    dx, dA, dB = (next(results) if want else None for want in ctx.wanted)
    dbias = None
    if ctx.bias_dtype:
        dbias = bias_gradient(dy, unflatten(shared).groups).to(ctx.bias_dtype)
    return dx, dbias, None, dA, dB, *(None for _ in shared[2:])


linear.register_fake(_allocate)
linear_backward.register_fake(_allocate_gradients)
linear.register_autograd(_differentiate, setup_context=_save)
