"""Plain torch: what every kernel computes, the last fallback, and the CPU path."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from safeq.backends.specs import AdapterSpec, Launch, Spec, WeightSpec
from safeq.dropout import Mask
from safeq.weights import QuantizedWeight
from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT
from safeq.weights.layouts import untile

_INT8_CHUNK = {"cpu": 2**20}  # weights decoded at once: the float32 steps then stay in the cache
# Likewise for a product on a CPU, where a larger temporary would be paged in anew on every call.
_PRODUCT_CHUNK = 2**22


def _block_scales(weight: QuantizedWeight, tables: Tensor) -> Tensor:
    size, scales = weight.format.nested_blocksize, weight.scales
    if not size:
        return scales
    starts = SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT
    _, codebook, offset, outer = tables.tensor_split(starts)
    if _suits_bitsandbytes(weight):
        expand = torch.ops.bitsandbytes.dequantize_blockwise.default
        return expand(scales, outer, codebook, size, torch.float32).add_(offset)
    return codebook[scales.int()].mul_(outer.repeat_interleave(size)[: len(scales)]).add_(offset)


def _suits_bitsandbytes(weight: QuantizedWeight) -> bool:
    """Its CPU kernels are three times as fast, but compile or misplace scales on other shapes."""
    kind, _, k, _, blocksize, *_ = weight.format
    return weight.data.is_cpu and kind in ("nf4", "fp4") and k % blocksize == 0 and blocksize < 2048


def _decode_int8(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    _, n, k, *_, layout = weight.format
    values = untile(weight.data, layout, n, k)
    out = values.new_empty(n, k, dtype=dtype)
    rows = max(_INT8_CHUNK.get(out.device.type, 2**26) // k, 1)
    for target, part, scales in zip(
        *(t.split(rows) for t in (out, values, weight.scales[:, None])), strict=True
    ):
        target.copy_(part.float().mul_(scales).mul_(1 / 127))
    return out


def decode(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """[out_features, in_features], computed in float32 and rounded once."""
    kind, n, k, _, blocksize, *_ = weight.format
    data, tables = weight.data, weight.tables
    if tables is None:
        return _decode_int8(weight, dtype)
    scales = _block_scales(weight, tables)
    if _suits_bitsandbytes(weight):
        return torch.ops.bitsandbytes.dequantize_4bit.default(
            data, scales, blocksize, kind, (n, k), dtype
        )
    # bitsandbytes stores the even element in the high nibble.
    pairs = torch.cartesian_prod(tables[:16], tables[:16])
    padded = pad(data, (0, len(scales) * blocksize // 2 - len(data)))
    values = pairs.index_select(0, padded.int()).view(-1, blocksize).mul_(scales[:, None])
    return values.flatten()[: n * k].view(n, k).to(dtype)


def _matrix(t: Tensor, dtype: torch.dtype, mask: Mask | None = None) -> Tensor:
    t = t.view(-1, t.shape[-1]).to(dtype)
    return t if mask is None else t * mask.factors(t)


def _thin(spec: AdapterSpec, factor: Tensor) -> Tensor:
    """A or B as [width, rank]."""
    return (factor.T if spec.is_a else factor).to(spec.math.adapter)


def dequantize(spec: WeightSpec, weight: QuantizedWeight) -> Tensor:
    return decode(weight, spec.math.compute)


def fold(spec: WeightSpec, weight: QuantizedWeight, A: Tensor, B: Tensor, scaling: float) -> Tensor:
    """W + scaling B A."""
    return (
        decode(weight, torch.float32)
        .addmm_(B.float(), A.float(), alpha=scaling)
        .to(spec.math.compute)
    )


def _slices(weight: QuantizedWeight, rows: int) -> Iterator[QuantizedWeight]:
    """A 4-bit weight whose blocks do not straddle rows, so many rows at a time."""
    assert weight.tables is not None
    form, k = weight.format._replace(nested_blocksize=0), weight.format.in_features
    scales = _block_scales(weight, weight.tables).split(rows * k // form.blocksize)
    for data, part in zip(weight.data.split(rows * k // 2), scales, strict=True):
        yield QuantizedWeight(
            form._replace(out_features=2 * len(data) // k), data, part, weight.tables
        )


def _base_product(
    spec: WeightSpec, x: Tensor, weight: QuantizedWeight, out: Tensor | None
) -> Tensor:
    """x W^T or x W in x's dtype, in `out` where that saves a copy."""
    kind, n, k, *_, layout = weight.format
    if kind == "int8" and layout == "row" and x.is_cpu and x.dtype == torch.bfloat16:
        # The integers are exact in bfloat16, so the scales can go to the smaller tensor.
        integers, scales = weight.data.view(n, k), weight.scales / 127
        if spec.transposed:
            return torch.mm((x * scales).to(x.dtype), integers.to(x.dtype), out=out)
        if len(x) <= 16 and k % 32 == 0:
            return torch._weight_int8pack_mm(x, integers, scales.to(x.dtype))
        return torch.mm(x, integers.to(x.dtype).T, out=out).mul_(scales.to(x.dtype))
    if n * k > _PRODUCT_CHUNK and not spec.transposed and _suits_bitsandbytes(weight):
        parts = _slices(weight, max(_PRODUCT_CHUNK // k, 1))
        return torch.cat([linear(x, decode(part, x.dtype)) for part in parts], 1, out=out)
    dense = decode(weight, x.dtype)
    return torch.mm(x, dense if spec.transposed else dense.T, out=out)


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
    """out = x W^T + low B^T + bias, or transposed, x W + low A. By default low = scaling x A^T."""
    x, target = x.view(-1, x.shape[-1]), out.data.view(-1, out.shape[-1])
    result = _base_product(spec, x, weight, target if x.dtype == out.dtype else None)
    if result is not target:
        target.copy_(result)
    if A is not None and B is not None:
        # For a few rows, casting the factors and starting a 16-bit product outlast the product.
        dtype = torch.float32 if spec.rows <= 32 and A.dtype == torch.float32 else spec.math.adapter
        low, scaling = (
            (linear(x.to(dtype), A.to(dtype)), scaling) if low is None else (low.to(dtype), 1.0)
        )
        up = (A if spec.transposed else B.T).to(dtype)
        if dtype == out.dtype:
            target.addmm_(low, up, alpha=scaling)
        else:
            target.add_(low @ up, alpha=scaling)
    if bias is not None:
        target.add_(bias)


def project(
    spec: AdapterSpec, t: Tensor, factor: Tensor, scaling: float, mask: Mask | None
) -> Tensor:
    """scaling drop(x) A^T or scaling dY B, as float32 [rows, rank]."""
    return (_matrix(t, spec.math.adapter, mask) @ _thin(spec, factor)).float().mul_(scaling)


def outer(
    spec: AdapterSpec, t: Tensor, low: Tensor, factor: Tensor, scaling: float, mask: Mask | None
) -> tuple[Tensor, Tensor | None]:
    """The factor's gradient, drop(t)^T low, and if the spec projects, `project`'s result too."""
    wide, low = _matrix(t, spec.math.adapter, mask), low.to(spec.math.adapter)
    gradient = (low.T @ wide if spec.is_a else wide.T @ low).to(factor.dtype)
    return gradient, project(spec, wide, factor, scaling, None) if spec.projects else None


def expand(spec: AdapterSpec, out: Tensor, low: Tensor, factor: Tensor, mask: Mask | None) -> None:
    """out = drop(low factor^T), plus what it held if the spec accumulates."""
    target = out.data.view(-1, spec.width)
    low, up = low.to(spec.math.adapter), _thin(spec, factor).T
    if mask is None and low.dtype == out.dtype:
        target.addmm_(low, up, beta=int(spec.accumulates))
    elif spec.accumulates:
        target.add_(_matrix(low @ up, low.dtype, mask))
    else:
        target.copy_(_matrix(low @ up, low.dtype, mask))


_KERNELS: dict[str, Launch] = {
    kernel.__name__: kernel for kernel in (dequantize, fold, multiply, project, outer, expand)
}


def bind(spec: Spec) -> Launch:
    kernel, device_type = partial(_KERNELS[spec.kernel], spec), spec.device.type

    def launch(*arguments: object) -> object:
        # Entering both contexts would cost a small layer a tenth of its time.
        if not (torch.is_grad_enabled() or torch.is_autocast_enabled(device_type)):
            return kernel(*arguments)
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            return kernel(*arguments)

    return launch
