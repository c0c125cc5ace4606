"""The autograd function of the layers that read one input."""

from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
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
        wanted, shape = ctx.needs_input_grad, x.shape
        saved: list[Any] = [x if True in wanted[3::3] or True in wanted[4::3] else None]
        ys, ctx.layers, ctx.call = [], [], (shape, x.dtype, dtypes, in_int8)
        for i, ((weight, _, adapter), (n, dtype)) in enumerate(zip(layers, outputs, strict=True)):
            A = B = drawn = None
            if adapter is not None:
                A, B, drawn = adapter.A, adapter.B, adapter.mask.drawn if adapter.mask else None
            saved += A, B, drawn, xas and xas[i], weight.data, weight.scales
            # No offloading or sharding takes the tables away.
            numbers = adapter and (adapter.scaling, adapter.dropout)
            ctx.layers.append((weight.format, weight.tables, numbers))
            ys.append(x.new_empty(*shape[:-1], n, dtype=dtype))
        ctx.save_for_backward(*saved)
        if len(ys) > 1:
            ctx.set_materialize_grads(False)
            if not wanted[1]:
                fixed = (y for i, y in enumerate(ys) if True not in wanted[3 * i + 2 : 3 * i + 5])
                ctx.mark_non_differentiable(*fixed)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *saved), (_, wants_x, *wanted) = ctx.saved_tensors, ctx.needs_input_grad
        x_shape, x_dtype, dtypes, in_int8 = ctx.call
        outputs: dict[int, Output] = {}
        in_torch = torch.is_grad_enabled()
        for i, (dy, (form, tables, numbers)) in enumerate(zip(dys, ctx.layers, strict=True)):
            if dy is not None:
                A, B, drawn, xa, data, scales = saved[_SAVED * i : _SAVED * (i + 1)]
                weight = QuantizedWeight.trusted(form, data, scales, tables)
                adapter = numbers and Adapter.saved(A, B, drawn, *numbers)
                outputs[i] = Output(dy, weight, adapter, wanted[3 * i + 1], wanted[3 * i + 2], xa)
                in_torch = in_torch or private.is_batched_gradient(dy)
        found: list[Tensor | None] = [None] * len(wanted)
        if not outputs:
            return None, None, *found
        operands = [*outputs.values()], x, x_shape, x_dtype, wants_x, dtypes
        dx, factors = (
            gradients_in_torch(*operands) if in_torch else gradients(*operands, in_int8=in_int8)
        )
        for j, (i, output) in enumerate(outputs.items()):
            dbias = bias_gradient(output.dy) if wanted[3 * i] else None
            found[3 * i : 3 * i + 3] = dbias, factors[2 * j], factors[2 * j + 1]
        return None, dx, *found


# `Function.apply` is this, after some Python for torch.func, whose calls never come here.
save_and_allocate = super(torch.autograd.Function, _SaveAndAllocate).apply  # type: ignore[misc]
