"""The differentiable operation of a layer, or of several that read one input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeq.backends import dropout
from safeq.backends.adapter import Adapter, with_biases
from safeq.backends.device import tracer
from safeq.backends.dispatch import dispatcher
from safeq.backends.launch import Activation, Epilogue, Launch, Segment, ready, ready_adapter
from safeq.backends.specs import ComputeDtypes
from safeq.ops import custom_ops
from safeq.ops.backward import (
    Output,
    bias_gradient,
    gradients,
    gradients_in_torch,
    output_in_torch,
    project,
)
from safeq.ops.checks import FLOATS, dtypes_of, refuse, refuse_compute_dtype
from safeq.ops.planning import run_matmul
from safeq.ops.sharing import run_shared
from safeq.options import Matmul
from safeq.private import torch as private
from safeq.weights import QuantizedWeight

Layer = tuple[QuantizedWeight, Tensor | None, Adapter | None]  # with its bias and its adapter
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
        layers, xas, dtypes, adapted_dtype, plain_dtype, in_int8 = rest
        wanted, shape = ctx.needs_input_grad, x.shape
        saved: list[Any] = [x if True in wanted[3::3] or True in wanted[4::3] else None]
        ys, ctx.layers, ctx.call = [], [], (shape, x.dtype, dtypes, in_int8)
        for (weight, _, adapter), xa in zip(layers, xas, strict=True):
            A = B = drawn = None
            if adapter is not None:
                A, B, drawn = adapter.A, adapter.B, adapter.mask.drawn if adapter.mask else None
            saved += A, B, drawn, xa, weight.data, weight.scales
            # No offloading or sharding takes the tables away.
            numbers = adapter and (adapter.scaling, adapter.dropout)
            ctx.layers.append((weight.format, weight.tables, numbers))
            dtype = plain_dtype if adapter is None else adapted_dtype
            ys.append(x.new_empty(*shape[:-1], weight.format.out_features, dtype=dtype))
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
    return shared_linear(x, ((weight, bias, adapter),), compute_dtype, matmul, out_dtype)[0]


def shared_linear(
    x: Tensor,
    layers: Sequence[Layer],
    compute_dtype: torch.dtype | None,
    matmul: Matmul | None = None,
    out_dtype: torch.dtype | None = None,
    activation: Activation | None = None,
) -> tuple[Tensor, ...]:
    """`linear` for each layer, in one launch where a kernel takes them all. None may be a DoRA.

    With an activation there are two layers, and if a kernel has that epilogue and no gradient is
    needed, the one output is activation(first) * second.
    """
    # The checks are spelled out, since each Python call here costs a short batch a few percent.
    shape, x_dtype, x_device = x.shape, x.dtype, x.device
    needs_grad, masked = x.requires_grad, False
    factor_dtype: torch.dtype | None = None
    epilogue: Epilogue | None = None
    resolved: list[Layer] = []
    trained: list[Tensor | None] = []
    for weight, bias, adapter in layers:
        form, device = weight.format, weight.data.device
        n, k = form.out_features, form.in_features
        if not shape or shape[-1] != k or x_dtype not in FLOATS or x_device != device:
            raise refuse("the input", x, f"[..., {k}]", device)
        A = B = None
        if adapter is not None:
            A, B = adapter.A, adapter.B
            a_shape, a_dtype, b_dtype = A.shape, A.dtype, B.dtype
            fits = len(a_shape) == 2 and a_shape[1] == k and a_shape[0]
            if not fits or a_dtype not in FLOATS or A.device != device:
                raise refuse("A", A, f"[rank, {k}]", device)
            if B.shape != (n, a_shape[0]) or b_dtype not in FLOATS or B.device != device:
                raise refuse("B", B, f"[{n}, {a_shape[0]}]", device)
            if adapter.bias is not None:
                bias = with_biases(bias, [adapter])
            if adapter.dropout or type(adapter.scaling) is not float or a_dtype != b_dtype:
                adapter = resolve(adapter, x)
                A, B, a_dtype = adapter.A, adapter.B, adapter.A.dtype
                masked = masked or adapter.mask is not None
            factor_dtype = a_dtype if factor_dtype in (None, a_dtype) else torch.float32
            needs_grad = needs_grad or A.requires_grad or B.requires_grad
            if adapter.magnitude is not None:
                epilogue = "dora_scale"
        if bias is not None:
            if bias.shape != (n,) or bias.dtype not in FLOATS or bias.device != device:
                raise refuse("the bias", bias, f"[{n}]", device)
            needs_grad = needs_grad or bias.requires_grad
        resolved.append((weight, bias, adapter))
        trained += bias, A, B
    if compute_dtype is not None and compute_dtype not in FLOATS:
        raise refuse_compute_dtype(compute_dtype)

    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x_device.type  # the last is slow
    dtypes, dtype = dtypes_of(x_dtype, compute_dtype, factor_dtype, device_type)
    dtype, plain_dtype = out_dtype or dtype, out_dtype or x_dtype  # with an adapter, and without
    if traced := tracer(x, *trained):
        return tuple(
            _traced(traced, x, layer, dtypes, dtype if layer[2] else plain_dtype, matmul)
            for layer in resolved
        )
    has_rows = 0 not in shape
    # Under a mask x A^T takes a kernel of its own anyway, which the backward pass is then spared.
    xas = _projections(x, resolved, dtypes) if masked and has_rows else [None] * len(resolved)
    if needs_grad and torch.is_grad_enabled():
        rest = resolved, xas, dtypes, dtype, plain_dtype, matmul is not None
        ys, activation = _save_and_allocate(rest, x, *trained), None
    else:
        ys, leading = [], shape[:-1]
        if activation and (dtype != plain_dtype or n != layers[0][0].format.out_features):
            activation = None
        for weight, _, adapter in resolved[:1] if activation else resolved:
            own = plain_dtype if adapter is None else dtype
            ys.append(x.new_empty(*leading, weight.format.out_features, dtype=own))
    if not has_rows:
        return tuple(ys)

    # As their constructors do, without the Python call in each.
    if len(resolved) == 1:
        segment = tuple.__new__(Segment, (ys[0], *resolved[0], xas[0], None))
        launch = tuple.__new__(Launch, (x, (segment,), None, epilogue))
        run_matmul(launch, dtypes, False, matmul == "int8")
        return (ys[0],)
    assert epilogue is None
    segments = []
    for i, layer in enumerate(resolved):
        segments.append(tuple.__new__(Segment, (ys[0 if activation else i], *layer, xas[i], None)))
    launch = tuple.__new__(Launch, (x, segments, None, activation))
    second = run_shared(launch, dtypes, False, matmul == "int8")
    return tuple(ys) if second is None else (ys[0], second)


def _projections(x: Tensor, layers: list[Layer], dtypes: ComputeDtypes) -> list[Tensor | None]:
    adapters = [ready_adapter(adapter) for _, _, adapter in layers if adapter]
    found = iter(project([ready(x)] * len(adapters), True, adapters, dtypes, None))
    return [next(found) if adapter else None for _, _, adapter in layers]


def _traced(
    by: str, x: Tensor, layer: Layer, dtypes: ComputeDtypes, dtype: torch.dtype,
    matmul: Matmul | None,
) -> Tensor:  # fmt: skip
    weight, bias, adapter = layer
    if by == "transform":
        return output_in_torch(x, weight, bias, adapter, dtypes).to(dtype)
    operands = custom_ops.flatten(weight, adapter, dtypes, matmul=matmul)
    return custom_ops.linear(x, bias, dtype, *operands)
