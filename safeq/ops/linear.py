"""The differentiable operation of a layer, or of several that read one input."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeq.backends import dropout
from safeq.backends.adapter import Adapter, with_biases
from safeq.backends.device import PLAIN_TENSORS, empty, tracer
from safeq.backends.dispatch import dispatcher
from safeq.backends.launch import (
    ALIGNMENT,
    Activation,
    Epilogue,
    Launch,
    Segment,
    ready,
    ready_adapter,
)
from safeq.backends.specs import ComputeDtypes, row_bucket
from safeq.ops import custom_ops
from safeq.ops.backward import (
    output_in_torch,
    project,
)
from safeq.ops.checks import (
    FLOATS,
    autocast_state,
    dtypes_of,
    refuse,
    refuse_compute_dtype,
    require,
    require_factors,
)
from safeq.ops.function import save_and_allocate
from safeq.ops.planning import MatmulRequest, plan_for, ready_segment, request_fields
from safeq.ops.plans import Plan
from safeq.ops.sharing import SharedRequest
from safeq.options import Matmul
from safeq.weights import QuantizedWeight

Layer = tuple[QuantizedWeight, Tensor | None, Adapter | None]  # with its bias and its adapter


class Described(list[Layer]):
    """Layers, and what a call reads from their tensors. It holds while those stay as they are."""

    __slots__ = ("are_ready", "key", "trained")
    key: Hashable  # the formats, shapes, dtypes and devices
    are_ready: bool  # whether kernels take the tensors as they are
    trained: list[Tensor | None]  # each layer's bias, A and B


class _Call(NamedTuple):
    """What follows from the shapes, dtypes and devices of operands that have been checked."""

    dtypes: ComputeDtypes
    outputs: tuple[tuple[int, torch.dtype], ...]  # each one's width and dtype
    plan: Plan | None = None  # None if there is nothing to compute
    epilogue: Epilogue | None = None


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
    xas: Sequence[Tensor | None] | None = None,
) -> tuple[Tensor, ...]:
    """`linear` for each layer, in one launch where a kernel takes them all. None may be a DoRA.

    With an activation there are two layers, and if a kernel has that epilogue and no gradient is
    needed, the one output is activation(first) * second. Only `_resolved` passes `xas`.
    """
    if tracer(x) or not (
        known := layers if type(layers) is Described else described(layers, xas is not None)
    ):
        return _resolved(x, layers, compute_dtype, matmul, out_dtype, activation)
    # Python's share decides a short batch's time. So this only reads what the checks would, and
    # operands that are like some that have passed them go straight to their plan.
    shape, device = [*x.shape], x.device
    k = shape.pop() if shape else 0
    rows = row_bucket(x.numel() // k) if k else 0
    # Reading a type is slow, and torch has no autocast state for a meta input, which is refused.
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else layers[0][0].data.device.type
    autocast = torch.is_autocast_enabled(device_type) and autocast_state(device_type)
    key: Any = known.key, rows, k, x.dtype, device, compute_dtype, out_dtype, matmul, autocast
    differentiates = False
    if torch.is_grad_enabled():
        for t in x, *known.trained:
            if t is not None and t.requires_grad:
                differentiates = True
                break
    if activation and not differentiates:
        key += (activation,)
    call: _Call | None = dispatcher.plans.get(key)
    if call is None:
        checked = _checked(x, layers, compute_dtype, out_dtype)
        options = matmul == "int8", None if differentiates else activation
        call = dispatcher.remember(
            key, device, partial(_planned, checked, x, rows, layers, *options)
        )

    dtypes, outputs, plan, epilogue = call
    if differentiates:
        rest = layers, xas, outputs, dtypes, matmul is not None
        ys = save_and_allocate(rest, x, *known.trained)
    else:
        ys = ()
        for n, dtype in outputs:
            ys += (empty(x, (*shape, n), dtype),)
    if plan is not None:
        segments: tuple[Segment, ...] = ()
        for i, layer in enumerate(layers):
            # As the constructor does, without its Python call. An activation has one output.
            fields = ys[0 if epilogue else i], *layer, xas and xas[i], None
            segments += (tuple.__new__(Segment, fields),)
        if not (known.are_ready and x.is_contiguous()) or x.data_ptr() % ALIGNMENT:
            x, segments = ready(x), tuple(map(ready_segment, segments))
        plan.run(tuple.__new__(Launch, (x, segments, None, epilogue)))
    return ys


def described(layers: Sequence[Layer], are_resolved: bool = False) -> Described | None:
    """None if a tracer must see one of the tensors, or an adapter has options to resolve."""
    key: tuple[Any, ...] = ()
    trained: list[Tensor | None] = []
    addresses, in_order = 0, True
    for weight, bias, adapter in layers:
        data = weight.data
        addresses |= data.data_ptr() | weight.scales.data_ptr()
        if adapter is None:
            key += weight.format, data.device
            trained += bias, None, None
        else:
            A, B, scaling, probability, own_bias, mask, magnitude = adapter
            dtype = A.dtype
            if not are_resolved and not (
                type(A) in PLAIN_TENSORS and type(B) in PLAIN_TENSORS and type(scaling) is float
                and not probability and own_bias is mask is None and B.dtype is dtype
            ):  # fmt: skip
                return None
            key += (
                weight.format, data.device, A.shape, B.shape, dtype, A.device, B.device,
                mask and mask.kind, magnitude is None,
            )  # fmt: skip
            trained += bias, A, B
            addresses |= A.data_ptr() | B.data_ptr()
            in_order = in_order and A.is_contiguous() and B.is_contiguous()
        if bias is not None:
            if type(bias) not in PLAIN_TENSORS:
                return None
            key += "bias", bias.shape, bias.dtype, bias.device
            addresses, in_order = addresses | bias.data_ptr(), in_order and bias.is_contiguous()
    known = Described(layers)
    # An object that stands for the key is quicker to hash and to compare than the key itself.
    known.key = dispatcher.plans.setdefault(key, object())
    known.trained, known.are_ready = trained, in_order and not addresses % ALIGNMENT
    return known


def _resolved(
    x: Tensor, given: Sequence[Layer], compute_dtype: torch.dtype | None, matmul: Matmul | None,
    out_dtype: torch.dtype | None, activation: Activation | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`shared_linear` for a call that is traced, or whose adapters have options."""
    layers: list[Layer] = []
    for weight, bias, adapter in given:
        if adapter is not None:
            require_factors(adapter, *weight.format[1:3], weight.data.device)
            bias = with_biases(bias, [adapter])
            adapter = resolve(adapter, x)._replace(magnitude=adapter.magnitude)
        layers.append((weight, bias, adapter))
    factors = [t for _, _, adapter in layers if adapter for t in adapter[:2]]
    if traced := tracer(x, *[bias for _, bias, _ in layers], *factors):
        dtypes, outputs, _, _ = _checked(x, layers, compute_dtype, out_dtype)
        return tuple(
            _traced(traced, x, layer, dtypes, dtype, matmul)
            for layer, (_, dtype) in zip(layers, outputs, strict=True)
        )
    xas: Sequence[Tensor | None] = [None] * len(layers)
    # Under a mask x A^T takes a kernel of its own anyway, which the backward pass is then spared.
    if _is_masked(layers) and x.numel():
        xas = _projections(x, layers, _checked(x, layers, compute_dtype, out_dtype).dtypes)
    return shared_linear(x, layers, compute_dtype, matmul, out_dtype, activation, xas)


def _is_masked(layers: Sequence[Layer]) -> bool:
    return any(adapter and adapter.mask for _, _, adapter in layers)


def _checked(
    x: Tensor, layers: Sequence[Layer], compute_dtype: torch.dtype | None,
    out_dtype: torch.dtype | None,
) -> _Call:  # fmt: skip
    """All that this reads must be in the key of `shared_linear`."""
    factor_dtype = None
    for weight, bias, adapter in layers:
        n, k, device = weight.format.out_features, weight.format.in_features, weight.data.device
        if not x.shape or x.shape[-1] != k or x.dtype not in FLOATS or x.device != device:
            raise refuse("the input", x, f"[..., {k}]", device)
        if adapter is not None:
            require_factors(adapter, n, k, device)
            alike = factor_dtype is None or factor_dtype == adapter.A.dtype
            factor_dtype = adapter.A.dtype if alike else torch.float32
        if bias is not None:
            require("the bias", bias, (n,), device)
    if compute_dtype is not None and compute_dtype not in FLOATS:
        raise refuse_compute_dtype(compute_dtype)
    dtypes, adapted = dtypes_of(x.dtype, compute_dtype, factor_dtype, x.device.type)
    outputs = tuple(
        (weight.format.out_features, out_dtype or (x.dtype if adapter is None else adapted))
        for weight, _, adapter in layers
    )
    return _Call(dtypes, outputs)


def _planned(
    call: _Call, x: Tensor, rows: int, layers: Sequence[Layer], in_int8: bool,
    activation: Activation | None,
) -> _Call:  # fmt: skip
    if not rows:
        return call
    fields = tuple(
        request_fields(*layer, _is_masked(layers), call.dtypes, x.dtype, dtype)
        for layer, (_, dtype) in zip(layers, call.outputs, strict=True)
    )
    is_dora = any(adapter and adapter.magnitude is not None for _, _, adapter in layers)
    if len(layers) == 1:
        epilogue: Epilogue | None = "dora_scale" if is_dora else None
        request = MatmulRequest(x.device, rows, *fields[0])
        plan = plan_for(request._replace(in_int8=in_int8, epilogue=epilogue))
        return call._replace(plan=plan, epilogue=epilogue)
    if is_dora:
        raise ValueError("a DoRA adapter cannot share a launch")
    if call.outputs[1:] != call.outputs[:1]:  # an activation takes two of one kind
        activation = None
    plan, gated = plan_for(SharedRequest(x.device, rows, fields, in_int8, activation))
    if gated:
        return _Call(call.dtypes, call.outputs[:1], plan, activation)
    return call._replace(plan=plan)


def _projections(x: Tensor, layers: Sequence[Layer], dtypes: ComputeDtypes) -> list[Tensor | None]:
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
