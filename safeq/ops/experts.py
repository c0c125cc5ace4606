"""The operations of a mixture of experts: route, multiply by group, combine.

A row is one of a token's choices. Rows stay in that order, token by token, and are never sorted.
"""

from typing import Any

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.alignment import ready
from safeq.backends.dispatch import Kernel, dispatcher
from safeq.backends.interface import Combine
from safeq.backends.specs import RowsSpec
from safeq.groups import Groups
from safeq.ops import registered
from safeq.ops.checks import refuse_compute_dtype, require
from safeq.ops.linear import PLAIN
from safeq.ops.precision import FLOATS, dtypes_of
from safeq.private import torch as private
from safeq.weights import QuantizedWeight


def route(experts: Tensor, count: int) -> Groups:
    """The groups for each token's choices, [tokens, choices], among `count` experts."""
    groups = Groups(count, experts.reshape(-1).to(torch.int32, copy=True))
    # Taken one by one, rows that share an expert each read it. With few rows, few do.
    few = experts.shape[0] <= 1 or 2 * experts.numel() <= count
    return groups if few else groups.sorted()


def _is_watched(*tensors: Tensor | None) -> bool:
    """Whether autograd, a compiler or a mode must see the call, which takes an operator."""
    if torch.compiler.is_compiling() or private.dispatch_modes() or private.jit_tracing():
        return True
    if private.transforms_active() or private.forward_ad_level() >= 0:
        raise NotImplementedError("4-bit experts support neither torch.func nor forward-mode AD.")
    recording = torch.is_grad_enabled()
    given = (t for t in tensors if t is not None)
    return any(type(t) not in PLAIN or (recording and t.requires_grad) for t in given)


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
    form, device, size, rows = (
        weight.format,
        weight.data.device,
        groups.size,
        groups.experts.shape[0],
    )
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
    math, _ = dtypes_of(x.dtype, compute_dtype, None if A is None else A.dtype, device.type)
    if transposed and math.adapter == torch.float16:  # `Adapter.headroom` guards the other side
        math = math._replace(adapter=torch.float32)
    operands = registered.Operands(weight, adapter, math, groups, transposed)
    if _is_watched(x, bias, A, B):
        return registered.linear(x, bias, x.dtype, *registered.flatten(*operands))
    return registered.output(x, bias, x.dtype, operands)


def _combine(y: Tensor, weights: Tensor) -> Tensor:
    if not y.numel():
        return y.new_zeros(weights.shape[0], y.shape[1])
    spec = RowsSpec("combine", dispatcher.profile(y.device), y.shape[1], y.dtype, weights.dtype)
    kernel: Kernel[Combine] = dispatcher.kernel(spec)
    return kernel.launch(ready(y), ready(weights))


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
    return (_combine_operator if _is_watched(y, weights) else _combine)(y, weights)
