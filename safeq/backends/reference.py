"""Plain torch: what every kernel computes, the last fallback, and the CPU path."""

from functools import partial

import torch
from torch import Tensor

from safeq.backends.specs import AdapterSpec, Launch, Spec, WeightSpec
from safeq.dropout import Mask, kept
from safeq.weights import QuantizedWeight
from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT
from safeq.weights.layouts import untile

_INT8_CHUNK = {"cpu": 2**17}  # weights decoded at once: the float32 steps then stay in the cache


def _block_scales(weight: QuantizedWeight, tables: Tensor) -> Tensor:
    size, scales = weight.format.nested_blocksize, weight.scales
    if not size:
        return scales
    outer = tables[SCALE_SCALES_AT:, None].expand(-1, size).flatten()[: len(scales)]
    inner = tables[SCALE_CODEBOOK_AT:].index_select(0, scales.int())
    return inner.mul_(outer).add_(tables[SCALE_OFFSET_AT])


def _decode_int8(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    _, n, k, *_, layout = weight.format
    values = untile(weight.data, layout, n, k)
    out = values.new_empty(n, k, dtype=dtype)
    rows = max(_INT8_CHUNK.get(out.device.type, 2**26) // k, 1)
    for target, part, scales in zip(*(t.split(rows) for t in (out, values, weight.scales[:, None])), strict=True):
        target.copy_(part.float().mul_(scales).mul_(1 / 127))
    return out


def decode(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """[out_features, in_features], computed in float32 and rounded once."""
    kind, n, k, _, blocksize, *_ = weight.format
    data, tables = weight.data, weight.tables
    if tables is None:
        return _decode_int8(weight, dtype)
    scales = _block_scales(weight, tables)
    if data.is_cpu and kind != "custom" and k % blocksize == 0 and blocksize < 2048:
        import bitsandbytes  # noqa: F401  (registers the operator)

        # Three times as fast. On other shapes it compiles a fallback or misplaces scales.
        return torch.ops.bitsandbytes.dequantize_4bit(data, scales, blocksize, kind, (n, k), dtype)
    # bitsandbytes stores the even element in the high nibble.
    pairs = torch.cartesian_prod(tables[:16], tables[:16])
    padded = torch.nn.functional.pad(data, (0, len(scales) * blocksize // 2 - len(data)))
    values = pairs.index_select(0, padded.int()).view(-1, blocksize).mul_(scales[:, None])
    return values.flatten()[: n * k].view(n, k).to(dtype)


def _matrix(t: Tensor, dtype: torch.dtype, mask: Mask | None = None) -> Tensor:
    t = t.view(-1, t.shape[-1]).to(dtype)
    return t if mask is None else torch.where(kept(mask, *t.shape), t, 0)


def _thin(spec: AdapterSpec, factor: Tensor) -> Tensor:
    """A or B as [width, rank]."""
    return (factor.T if spec.is_a else factor).to(spec.math.adapter)


def dequantize(spec: WeightSpec, weight: QuantizedWeight) -> Tensor:
    return decode(weight, spec.math.compute)


def fold(spec: WeightSpec, weight: QuantizedWeight, A: Tensor, B: Tensor, scaling: float) -> Tensor:
    """W + scaling B A."""
    return decode(weight, torch.float32).addmm_(B.float(), A.float(), alpha=scaling).to(spec.math.compute)


def multiply(
    spec: WeightSpec,
    out: Tensor,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    A: Tensor | None,
    B: Tensor | None,
    scaling: float,
    low: Tensor | None,
) -> None:
    """out = x W^T + low B^T + bias, or if transposed x W + low A. `low` defaults to scaling x A^T."""
    inputs, dense = _matrix(x, torch.float32), decode(weight, torch.float32)
    result = inputs @ (dense if spec.transposed else dense.T)
    if A is not None and B is not None:
        low = inputs @ A.float().T * scaling if low is None else low
        result.addmm_(low, (A if spec.transposed else B.T).float())
    out.data.view_as(result).copy_(result if bias is None else result + bias)


def project(spec: AdapterSpec, t: Tensor, factor: Tensor, scaling: float, mask: Mask | None) -> Tensor:
    """scaling drop(x) A^T or scaling dY B, as float32 [rows, rank]."""
    return (_matrix(t, spec.math.adapter, mask) @ _thin(spec, factor)).float().mul_(scaling)


def outer(
    spec: AdapterSpec, t: Tensor, low: Tensor, factor: Tensor, scaling: float, mask: Mask | None
) -> tuple[Tensor, Tensor | None]:
    """The factor's gradient, drop(t)^T low, and if the spec projects, `project`'s result too."""
    wide, low = _matrix(t, spec.math.adapter, mask), low.to(spec.math.adapter)
    gradient = (low.T @ wide if spec.is_a else wide.T @ low).to(factor.dtype)
    return gradient, project(spec, wide, factor, scaling, None) if spec.projects else None


def expand(
    spec: AdapterSpec, out: Tensor, low: Tensor, factor: Tensor, bias: Tensor | None, mask: Mask | None
) -> None:
    """out = drop(low factor^T) + bias, plus what it held if the spec accumulates."""
    target = out.data.view(-1, spec.width)
    term = _matrix(low.to(spec.math.adapter) @ _thin(spec, factor).T, out.dtype, mask)
    if bias is not None:
        term += bias
    target.add_(term) if spec.accumulates else target.copy_(term)


_KERNELS: dict[str, Launch] = {
    kernel.__name__: kernel for kernel in (dequantize, fold, multiply, project, outer, expand)
}


def bind(spec: Spec) -> Launch:
    kernel = partial(_KERNELS[spec.kernel], spec)

    def launch(*arguments: object) -> object:
        with torch.no_grad(), torch.autocast(spec.device.type, enabled=False):
            return kernel(*arguments)

    return launch
