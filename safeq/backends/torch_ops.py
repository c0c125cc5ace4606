"""The last backend: plain torch, which takes every device and weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from safeq.adapter import Adapter
from safeq.backends import decoding, rotation, torch_adapters
from safeq.backends.alignment import ready, ready_weight
from safeq.backends.interface import Launcher
from safeq.backends.specs import AdapterSpec, RowsSpec, Spec, WeightSpec
from safeq.groups import Groups
from safeq.private import torch as private
from safeq.weights import QuantizedWeight

# Weights that a forward product decodes at once. A CPU would page a larger temporary in anew on
# every call, and on a GPU stock's int8 product makes no dense copy at all.
_CPU_SLICE, _GPU_SLICE = 2**22, 2**24

Decode = Callable[[QuantizedWeight, torch.dtype], Tensor]
# x W^T or x W as a new matrix, or in the given one where that saves a copy.
BaseProduct = Callable[[WeightSpec, Tensor, QuantizedWeight, Tensor | None], Tensor]


def dequantize(spec: WeightSpec, weight: QuantizedWeight) -> Tensor:
    return _decoder(spec)(weight, spec.math.decoded)


def _decoder(spec: WeightSpec) -> Decode:
    chunk = decoding.CPU_CHUNK if spec.profile.is_cpu else decoding.GPU_CHUNK
    return partial(decoding.decode, chunk=chunk)


def fold(spec: WeightSpec, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
    dense = _decoder(spec)(weight, torch.float32)
    return dense.addmm_(adapter.B.float(), adapter.A.float(), alpha=adapter.scaling).to(
        spec.math.decoded
    )


def decoded_product(
    decode: Decode, spec: WeightSpec, x: Tensor, weight: QuantizedWeight, out: Tensor | None
) -> Tensor:
    """A `BaseProduct` by way of dense slices of the weight."""
    values = _CPU_SLICE if spec.profile.is_cpu else _GPU_SLICE
    if spec.transposed or weight.shape.numel() <= values:
        dense = decode(weight, spec.math.decoded)
        return torch.mm(x, dense if spec.transposed else dense.T, out=out)
    out, start = x.new_empty(len(x), spec.out_width) if out is None else out, 0
    for part in decoding.slices(weight, values):
        stop = start + part.format.out_features
        torch.mm(x, decode(part, spec.math.decoded).T, out=out[:, start:stop])
        start = stop
    return out


def _scale_integers(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """int8 in one pass, which on a GPU needs no temporary. The last bit may differ."""
    dense = weight.data.new_empty(weight.shape, dtype=dtype)
    return torch.mul(weight.data.view(weight.shape), (weight.scales / 127)[:, None], out=dense)


def _base_product(
    spec: WeightSpec, x: Tensor, weight: QuantizedWeight, out: Tensor | None
) -> Tensor:
    rows_of_integers = spec.format.kind == "int8" and spec.format.layout == "row"
    if rows_of_integers and not spec.profile.is_cpu:
        return decoded_product(_scale_integers, spec, x, weight, out)
    if not (rows_of_integers and x.dtype == torch.bfloat16):
        return decoded_product(_decoder(spec), spec, x, weight, out)
    # The integers are exact in bfloat16, so the scales can go to the smaller tensor.
    integers, scales = weight.data.view(weight.shape), weight.scales / 127
    if spec.transposed:
        return torch.mm((x * scales).to(x.dtype), integers.to(x.dtype), out=out)
    if len(x) <= 16 and spec.x_width % 32 == 0 and private.int8_product is not None:
        return private.int8_product(x, integers, scales.to(x.dtype))
    return torch.mm(x, integers.to(x.dtype).T, out=out).mul_(scales.to(x.dtype))


def _narrowed(xa: Tensor, dtype: torch.dtype, adapter: Adapter, is_a: bool) -> tuple[Tensor, float]:
    """xa in that dtype, and what to multiply its product by. What meets A is a gradient."""
    headroom = adapter.headroom if dtype == torch.float16 and not is_a else 1.0
    return (xa if headroom == 1 else xa / headroom).to(dtype), headroom


def multiply(
    spec: WeightSpec, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
    adapter: Adapter | None, xa: Tensor | None, groups: None,
    base_product: BaseProduct = _base_product,
) -> None:  # fmt: skip
    x, target = x.view(-1, spec.x_width).to(spec.math.product), out.data.view(-1, spec.out_width)
    result = base_product(spec, x, weight, target if x.dtype == out.dtype else None)
    if result is not target:
        target.copy_(result)
    del result
    if adapter is not None:
        # For a few rows, casting the factors and starting a 16-bit product outlast the product.
        few = spec.rows <= 32 and spec.factor_dtype == torch.float32
        dtype = torch.float32 if few else spec.math.adapter
        if xa is None:
            xa, scaling = linear(x.to(dtype), adapter.A.to(dtype)), adapter.scaling
        else:
            xa, scaling = _narrowed(xa, dtype, adapter, spec.transposed)
        up = (adapter.A if spec.transposed else adapter.B.T).to(dtype)
        if dtype == out.dtype:
            target.addmm_(xa, up, alpha=scaling)
        else:
            target.add_(xa @ up, alpha=scaling)
    if bias is not None:
        target.add_(bias)


def multiply_int8(spec: WeightSpec, *operands: Any, **named: Any) -> None:
    multiply(spec, *operands, **named, base_product=partial(rotation.product, _decoder(spec)))  # type: ignore[misc]


def _matrix(spec: AdapterSpec, t: Tensor, adapter: Adapter) -> Tensor:
    """Under the mask, if the spec has one."""
    t = t.view(-1, spec.width).to(spec.math.adapter)
    return t * adapter.mask.factors(t) if spec.mask and adapter.mask else t


def _thin(spec: AdapterSpec, adapter: Adapter) -> Tensor:
    """A or B as [width, rank]."""
    return (adapter.A.mT if spec.is_a else adapter.B).to(spec.math.adapter)


def _times(t: Tensor, matrices: Tensor, groups: Groups | None) -> Tensor:
    """Each row times the matrix, or times its expert's."""
    if groups is None:
        return t @ matrices
    result = t.new_zeros(len(groups.experts), matrices.shape[-1])
    for expert, rows in groups.members():
        result.index_copy_(0, rows, groups.take(t, rows) @ matrices[expert])
    return result


def _projection(spec: AdapterSpec, wide: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
    return _times(wide, _thin(spec, adapter), groups).float().mul_(adapter.scaling)


def project(spec: AdapterSpec, t: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
    return _projection(spec, _matrix(spec, t, adapter), adapter, groups)


def outer(
    spec: AdapterSpec, t: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
) -> tuple[Tensor, Tensor | None]:
    def product(wide: Tensor, thin: Tensor) -> Tensor:
        return thin.T @ wide if spec.is_a else wide.T @ thin

    wide = _matrix(spec, t, adapter)
    thin, headroom = _narrowed(xa, spec.math.adapter, adapter, spec.is_a)
    if groups is None:
        gradient = product(wide, thin).to(spec.factor_dtype)
    else:
        factor = adapter.A if spec.is_a else adapter.B
        gradient = factor.new_zeros(factor.shape)
        for expert, rows in groups.members():
            gradient[expert] = product(groups.take(wide, rows), groups.take(thin, rows))
    projected = _projection(spec, wide, adapter, groups) if spec.projects else None
    return gradient if headroom == 1 else gradient.mul_(headroom), projected


def expand(
    spec: AdapterSpec, out: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
) -> None:
    target, up = out.data.view(-1, spec.width), _thin(spec, adapter).mT
    xa, headroom = _narrowed(xa, spec.math.adapter, adapter, spec.is_a)
    if not spec.mask and groups is None and xa.dtype == out.dtype:
        target.addmm_(xa, up, beta=int(spec.accumulates), alpha=headroom)
    else:
        term = _matrix(spec, _times(xa, up, groups), adapter)
        (target if spec.accumulates else target.zero_()).add_(term, alpha=headroom)


def move(spec: RowsSpec, out: Tensor, t: Tensor, groups: Groups, first: int, stop: int) -> None:
    assert groups.order is not None and groups.offsets is not None
    rows = groups.order[int(groups.offsets[first]) : int(groups.offsets[stop])].long()
    if spec.kernel == "gather":
        out[: len(rows)] = groups.take(t, rows)
    else:
        out.data[rows] += t[: len(rows)]


def combine(spec: RowsSpec, y: Tensor, weights: Tensor) -> Tensor:
    choices, weights = y.view(*weights.shape, spec.width), weights.float()[..., None]
    if y.numel() <= decoding.CPU_CHUNK:
        return (choices * weights).sum(1).to(y.dtype)
    sums = choices[:, 0] * weights[:, 0]  # one choice at a time needs no float32 copy of y
    for choice in range(1, choices.shape[1]):
        sums.addcmul_(choices[:, choice], weights[:, choice])
    return sums.to(y.dtype)


_KERNELS: dict[str, Callable[..., Any]] = {"gather": move, "scatter": move} | {
    kernel.__name__: kernel
    for kernel in (dequantize, fold, project, outer, expand, combine, multiply, multiply_int8)
}
_KERNELS |= torch_adapters.KERNELS


def outside_autograd(kernel: Callable[..., Any], spec: Spec) -> Launcher:
    """Binds the spec, and keeps autograd and autocast away."""
    device_type = spec.profile.device.type

    def launch(*operands: Any, **named: Any) -> Any:
        # Entering both contexts would cost a small layer a tenth of its time.
        if not (torch.is_grad_enabled() or torch.is_autocast_enabled(device_type)):
            return kernel(spec, *operands, **named)
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            return kernel(spec, *operands, **named)

    return launch


def bind(spec: Spec) -> Launcher:
    if isinstance(spec, WeightSpec) and spec.groups is not None:
        one = bind(spec._replace(groups=None, rows=spec.groups.rows_each(spec.rows)))
        return partial(expert_by_expert, one)
    return outside_autograd(_KERNELS[spec.kernel], spec)


def expert_by_expert(
    multiply_one: Callable[..., Any], out: Tensor, x: Tensor, weight: QuantizedWeight,
    bias: Tensor | None, adapter: Adapter | None, xa: Tensor | None, groups: Groups,
) -> None:  # fmt: skip
    """A grouped product from an ordinary one. It waits for the device to learn the routing."""
    height, target, x = weight.format.out_features // groups.size, out.data.zero_(), x.detach()
    for expert, rows in groups.members():
        result = target.new_empty(len(rows), target.shape[1])
        own = adapter and adapter._replace(A=ready(adapter.A[expert]), B=ready(adapter.B[expert]))
        multiply_one(
            result,
            groups.take(x, rows),
            ready_weight(decoding.row_range(weight, expert * height, (expert + 1) * height)),
            None if bias is None else ready(bias[expert]),
            own,
            None if xa is None else groups.take(xa, rows),
            None,
        )
        target.index_copy_(0, rows, result)
