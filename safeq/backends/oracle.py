"""What every kernel computes, naively and in float64, which no precision flag of torch's can blur.

Each function takes a spec and then its kernel's operands (see `interface.py`), changes nothing, and
returns what the kernel returns or writes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends import rotation
from safeq.backends.specs import AdapterSpec, RowsSpec, WeightSpec
from safeq.groups import Groups
from safeq.weights import QuantizedWeight
from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT
from safeq.weights.layouts import untile


def decode(weight: QuantizedWeight) -> Tensor:
    """In float32, since a format is defined by its roundings."""
    form, scales, tables = weight.format, weight.scales, weight.tables
    if tables is None:
        return untile(weight.data, form.layout, *weight.shape) * scales[:, None] * (1 / 127)
    if form.nested_blocksize:
        outer = tables[SCALE_SCALES_AT + torch.arange(len(scales)) // form.nested_blocksize]
        scales = tables[SCALE_CODEBOOK_AT + scales.long()] * outer + tables[SCALE_OFFSET_AT]
    at = torch.arange(weight.shape.numel())
    packed = weight.data[at // 2].long()
    codes = torch.where(at % 2 == 0, packed >> 4, packed & 15)
    return (tables[codes] * scales[at // form.blocksize]).view(weight.shape)


def _rows(t: Tensor, groups: Groups | None) -> Tensor:
    """As a matrix, with a token's row repeated for each of its choices."""
    t = t.double().view(-1, t.shape[-1])
    return t if groups is None else t.repeat_interleave(len(groups.experts) // len(t), 0)


def _times(t: Tensor, matrices: Tensor, groups: Groups | None) -> Tensor:
    """Each row times the matrix, or times its expert's."""
    if groups is None:
        return t @ matrices.double()
    result = t.new_zeros(len(t), matrices.shape[-1])
    for expert, matrix in enumerate(matrices):
        result[groups.experts == expert] = t[groups.experts == expert] @ matrix.double()
    return result


def _masked(spec: AdapterSpec, t: Tensor, adapter: Adapter) -> Tensor:
    return t * adapter.mask.factors(t) if spec.mask and adapter.mask else t


def _in_int8(rows: Tensor, spec: WeightSpec) -> Tensor:
    integers, scales = rotation.rounded(rows.to(spec.math.product), torch.float64)
    return integers * scales[:, None]


def dequantize(spec: WeightSpec, weight: QuantizedWeight) -> Tensor:
    return decode(weight).to(spec.math.decoded)


def fold(spec: WeightSpec, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
    return decode(weight).double() + adapter.scaling * adapter.B.double() @ adapter.A.double()


def multiply(
    spec: WeightSpec, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
    adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
) -> Tensor:  # fmt: skip
    inputs, dense = _rows(x, groups), decode(weight)
    dense = dense if groups is None else dense.unflatten(0, (groups.size, -1))
    dense = dense if spec.transposed else dense.mT
    if spec.kernel == "multiply_int8":
        inputs, dense = _in_int8(inputs, spec), _in_int8(dense.T, spec).T
    result = _times(inputs, dense, groups)
    if adapter is not None:
        xa = project(spec.projection(), x, adapter, groups) if xa is None else xa.double()
        result += _times(xa, adapter.A if spec.transposed else adapter.B.mT, groups)
    if bias is not None:
        result += _times(inputs.new_ones(len(inputs), 1), bias.unsqueeze(-2), groups)
    return result


def project(spec: AdapterSpec, t: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
    factor = adapter.A.mT if spec.is_a else adapter.B
    return adapter.scaling * _times(_masked(spec, _rows(t, groups), adapter), factor, groups)


def outer(
    spec: AdapterSpec, t: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
) -> tuple[Tensor, Tensor | None]:
    wide, thin = _masked(spec, _rows(t, groups), adapter), xa.double()
    if groups is not None:
        thin = thin * (groups.experts == torch.arange(groups.size)[:, None])[..., None]
    gradient = thin.mT @ wide if spec.is_a else wide.T @ thin
    return gradient, project(spec, t, adapter, groups) if spec.projects else None


def expand(
    spec: AdapterSpec, out: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
) -> Tensor:
    term = _times(xa.double(), adapter.A if spec.is_a else adapter.B.mT, groups)
    return _masked(spec, term, adapter) + (out.double() if spec.accumulates else 0)


def move(spec: RowsSpec, out: Tensor, t: Tensor, groups: Groups, first: int, stop: int) -> Tensor:
    rows = torch.cat([(groups.experts == expert).nonzero()[:, 0] for expert in range(first, stop)])
    result = out.to(torch.float64, copy=True)
    if spec.kernel == "gather":
        result[: len(rows)] = _rows(t, groups)[rows]
    else:
        result[rows] += t[: len(rows)]
    return result


def combine(spec: RowsSpec, y: Tensor, weights: Tensor) -> Tensor:
    return (y.double().view(*weights.shape, -1) * weights.double()[..., None]).sum(1)


def norms(spec: WeightSpec, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
    delta = adapter.scaling * adapter.B.double() @ adapter.A.double()
    return (dequantize(spec, weight) + delta).norm(dim=1)


def scale(spec: RowsSpec, out: Tensor, z: Tensor, gains: Tensor, bias: Tensor | None) -> Tensor:
    return z.double() * gains + (0 if bias is None else bias)


def scale_back(spec: RowsSpec, dy: Tensor, z: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    return dy.double() * gains, (_rows(dy, None) * _rows(z, None)).sum(0)


def mix(
    spec: RowsSpec, out: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]
) -> Tensor:
    result = out.to(torch.float64, copy=True)
    for index, owner in enumerate(owners):
        if owner >= 0:
            A, B = adapters[owner].A.double(), adapters[owner].B.double()
            result[index] += adapters[owner].scaling * x[index].double() @ A.T @ B.T
    return result


KERNELS: dict[str, Callable[..., Any]] = {"gather": move, "scatter": move} | {
    kernel.__name__: kernel
    for kernel in (dequantize, fold, multiply, project, outer, expand, combine)
}
KERNELS |= {kernel.__name__: kernel for kernel in (norms, scale, scale_back, mix)}
KERNELS["multiply_int8"] = multiply
