"""The operations of a mixture of experts: route, multiply by group, combine.

A row is one of a token's choices. Rows stay in that order, token by token, and are never sorted.
"""

from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.device import tracer
from safeq.backends.dispatch import dispatcher
from safeq.backends.launch import Groups, ready
from safeq.backends.specs.moe import CombineSpec
from safeq.ops import custom_ops
from safeq.ops.checks import FLOATS, dtypes_of, refuse_compute_dtype, require
from safeq.ops.expert_plans import order_of, reads_b_in_place, reordered
from safeq.private import torch as private
from safeq.weights import QuantizedWeight


def route(experts: Tensor, count: int) -> Groups:
    """The groups for each token's choices, [tokens, choices], among `count` experts."""
    groups = Groups(count, experts.reshape(-1).to(torch.int32, copy=True))
    # Taken one by one, rows that share an expert each read it. With few rows, few do.
    few = experts.shape[0] <= 1 or 2 * experts.numel() <= count
    return groups if few else groups.sorted()


def _needs_operator(*tensors: Tensor | None) -> bool:
    """Whether autograd or a tracer must see the call."""
    if (traced := tracer(*tensors)) == "transform":
        raise NotImplementedError("4-bit experts support neither torch.func nor forward-mode AD.")
    if traced or not torch.is_grad_enabled():
        return traced is not None
    return any(t is not None and t.requires_grad for t in tensors)


def _stacked(
    adapter: Adapter, size: int, shape: tuple[int, int], transposed: bool, device: torch.device
) -> Adapter:
    """peft's factors as views with the expert first, A along the stored rows and B across them."""
    outputs, inputs = shape
    rank = max(adapter.A.shape[0] // size, 1)
    require("A", adapter.A, (size * rank, inputs), device)
    require("B", adapter.B, (outputs, rank * size), device)
    if adapter.dropout or adapter.bias is not None:
        raise ValueError("An adapter on experts takes neither dropout nor a bias.")
    A, B = (
        adapter.A.unflatten(0, (size, rank)),
        adapter.B.unflatten(1, (rank, size)).permute(2, 0, 1),
    )
    if A.dtype != B.dtype:
        A, B = A.float(), B.float()
    scaling = float(adapter.scaling)
    return Adapter(B.mT, A.mT, scaling) if transposed else Adapter(A, B, scaling)


class _ExpertFirst(torch.autograd.Function):
    """Between peft's order of a factor and the kernels', which has the expert first."""

    @staticmethod
    def forward(ctx: Any, factor: Tensor, copies: bool) -> Tensor:
        ctx.order = order_of(factor)
        return reordered(factor) if copies else factor.view_as(factor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """In its factor's order, a gradient needs no further copy."""
        if gradient.requires_grad or private.is_batched_gradient(gradient) or tracer(gradient):
            return gradient, None
        return reordered(gradient, ctx.order), None


def _for_both_passes(factor: Tensor, room: int) -> Tensor:
    """If a trained factor's copy fits in `room` bytes, one copy serves the backward pass too."""
    if factor.requires_grad and not factor.is_contiguous():
        return _ExpertFirst.apply(factor, factor.nbytes <= room)
    return factor


def grouped_linear(
    x: Tensor,
    weight: QuantizedWeight,
    groups: Groups,
    bias: Tensor | None,
    adapter: Adapter | None,
    compute_dtype: torch.dtype | None,
    *,
    transposed: bool = False,
) -> Tensor:
    """Each row's input times its expert's matrix, plus that expert's bias and adapter.

    x has a row for each token or for each choice. `weight` is the experts one below the other, each
    [outputs, inputs], or if transposed [inputs, outputs]. The adapter is laid out as peft's
    `target_parameters` are. The result has x's dtype.
    """
    form, device = weight.format, weight.data.device
    size, rows = groups.size, groups.experts.shape[0]
    height = form.out_features // size
    whole_blocks = not form.blocksize or height * form.in_features % form.blocksize == 0
    if form.out_features % size or form.layout != "row" or not whole_blocks:
        shape = [form.out_features, form.in_features]
        raise ValueError(f"a weight of shape {shape} is not {size} experts of whole blocks each")
    outputs, inputs = (form.in_features, height) if transposed else (height, form.in_features)
    tokens = x.shape[0] if x.ndim == 2 and x.shape[0] and rows and rows % x.shape[0] == 0 else rows
    require("the input", x, (tokens, inputs), device)
    if groups.experts.device != device:
        raise ValueError(f"the routing is on {groups.experts.device}, but the experts on {device}")
    if compute_dtype is not None and compute_dtype not in FLOATS:
        raise refuse_compute_dtype(compute_dtype)
    if bias is not None:
        require("the bias", bias, (size, outputs), device)
    A = B = None
    if adapter is not None:
        adapter = _stacked(adapter, size, (outputs, inputs), transposed, device)
        A, B = adapter.A, adapter.B
    dtypes, _ = dtypes_of(x.dtype, compute_dtype, None if A is None else A.dtype, device.type)
    if transposed and dtypes.adapter == torch.float16:  # `Adapter.headroom` guards the other side
        dtypes = dtypes._replace(adapter=torch.float32)
    operands = custom_ops.Operands(weight, adapter, dtypes, groups, transposed)
    if not _needs_operator(x, bias, A, B):
        return custom_ops.output(x, bias, x.dtype, operands)
    if adapter is not None and not tracer(x, bias, A, B):
        # What is kept for the backward pass grows by no more than the result, for each factor.
        room = 0 if reads_b_in_place(groups, transposed) else rows * outputs * x.element_size()
        A, B = _for_both_passes(adapter.A, room), _for_both_passes(adapter.B, room)
        operands = operands._replace(adapter=adapter._replace(A=A, B=B))
    return custom_ops.linear(x, bias, x.dtype, *custom_ops.flatten(*operands))


def _combine(y: Tensor, weights: Tensor) -> Tensor:
    if not y.numel():
        return y.new_zeros(weights.shape[0], y.shape[1])
    spec = CombineSpec(dispatcher.profile(y.device), y.shape[1], y.dtype, weights.dtype)
    return dispatcher.kernel(spec).run(ready(y), ready(weights))


def _save_both(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (y, weights), (wants_y, wants_weights) = ctx.saved_tensors, ctx.needs_input_grad
    dy = dweights = None
    if wants_y:
        dy = (weights.to(y.dtype)[..., None] * gradient[:, None]).flatten(0, 1)
    if wants_weights:
        products = y.unflatten(0, weights.shape) * gradient[:, None]
        dweights = products.sum(-1, dtype=torch.float32).to(weights.dtype)
    return dy, dweights


_combine_operator = torch.library.custom_op("safeq::combine", _combine, mutates_args=())
_combine_operator.register_fake(lambda y, weights: y.new_empty(weights.shape[0], y.shape[1]))
_combine_operator.register_autograd(_differentiate, setup_context=_save_both)


def combine(y: Tensor, weights: Tensor) -> Tensor:
    """Each token's rows times its weights, [tokens, choices], summed in float32 in fixed order."""
    require("the routing weights", weights, (weights.shape[0], weights.shape[-1]), y.device)
    require("the experts' output", y, (weights.numel(), y.shape[-1]), y.device)
    return (_combine_operator if _needs_operator(y, weights) else _combine)(y, weights)
