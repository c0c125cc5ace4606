"""The autograd function of the layers that read one input."""

from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.device import empty
from safeq.ops.backward import Output, bias_gradient, gradients, gradients_in_torch
from safeq.private import torch as private
from safeq.weights import QuantizedWeight

_SAVED = 6  # tensors for each layer


class _SaveAndAllocate(torch.autograd.Function):
    """Leaves the matmul to its caller, so that a checkpoint's recomputation can stop before it."""

    @staticmethod
    def forward(
        ctx: Any,
        rest: tuple[Any, ...],
        x: Tensor,
        *trained: Tensor | None,  # each layer's bias, A and B
    ) -> tuple[Tensor, ...]:
        layers, xas, outputs, dtypes, in_int8 = rest
        wanted, shape = ctx.needs_input_grad, (*x.shape,)
        saved: list[Any] = [x if True in wanted[3::3] or True in wanted[4::3] else None]
        ys: list[Tensor] = []
        kept: list[Any] = []
        ctx.call = kept, shape, x.dtype, dtypes, in_int8
        for weight, _, adapter in layers:
            A = B = drawn = numbers = None
            if adapter is not None:
                A, B, scaling, dropout, _, mask, _ = adapter
                drawn, numbers = mask and mask.drawn, (scaling, dropout)
            i = len(ys)
            saved += A, B, drawn, xas and xas[i], weight.data, weight.scales
            # No offloading or sharding takes the tables away.
            kept.append((weight.format, weight.tables, numbers))
            n, dtype = outputs[i]
            ys.append(empty(x, (*shape[:-1], n), dtype))
        ctx.save_for_backward(*saved)
        if len(ys) > 1:
            ctx.set_materialize_grads(False)
            if not wanted[1]:
                fixed = (y for i, y in enumerate(ys) if True not in wanted[3 * i + 2 : 3 * i + 5])
                ctx.mark_non_differentiable(*fixed)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        layers, x_shape, x_dtype, dtypes, in_int8 = ctx.call
        found: list[Tensor | None] = [None] * len(wanted)
        places: list[int] = []
        outputs, in_torch = [], torch.is_grad_enabled()
        for i, dy in enumerate(dys):
            if dy is not None:
                (form, tables, numbers), at = layers[i], 3 * i + 3  # where its A is
                A, B, drawn, xa, data, scales = saved[_SAVED * i + 1 : _SAVED * (i + 1) + 1]
                weight = QuantizedWeight.trusted(form, data, scales, tables)
                adapter = numbers and Adapter.saved(A, B, drawn, *numbers)
                outputs.append(Output(dy, weight, adapter, wanted[at], wanted[at + 1], xa))
                places += at, at + 1
                in_torch = in_torch or private.is_batched_gradient(dy)
                if wanted[at - 1]:
                    found[at - 1] = bias_gradient(dy)
        if outputs:
            operands = outputs, saved[0], x_shape, x_dtype, wanted[1], dtypes
            found[1], factors = (
                gradients_in_torch(*operands) if in_torch else gradients(*operands, in_int8=in_int8)
            )
            for i, at in enumerate(places):
                found[at] = factors[i]
        return tuple(found)


# `Function.apply` is this, after some Python for torch.func, whose calls never come here.
save_and_allocate = super(torch.autograd.Function, _SaveAndAllocate).apply  # type: ignore[misc]
