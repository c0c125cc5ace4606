"""The forward and backward pass as sequences of kernels, outside autograd.

Up to some hundreds of rows one fused kernel multiplies straight from the packed bytes. Beyond
that the weight is dequantized for cuBLAS, with the adapter folded in if possible. The base
product's kernel depends on shape and format alone, so an adapter with B = 0 changes no bit.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeq.backends.hardware import hardware, unsupported_gpu
from safeq.backends.ladder import Kernel, kernel_for
from safeq.backends.specs import AdapterSpec, Math, WeightSpec, row_bucket
from safeq.dropout import Mask
from safeq.weights import QuantizedWeight


class Update(NamedTuple):
    """scaling * (x under the mask) A^T B^T; `scaling` includes dropout's 1 / (1 - p)."""

    A: Tensor
    B: Tensor
    scaling: float
    mask: Mask | None


class Wanted(NamedTuple):
    x: bool
    A: bool
    B: bool


def ready(t: Tensor) -> Tensor:
    """Contiguous and aligned, as kernels take it. Views into flat buffers may not be."""
    if t.is_contiguous() and not t.data_ptr() % 16:
        return t
    return t.detach().clone(memory_format=torch.contiguous_format)


def ready_weight(weight: QuantizedWeight) -> QuantizedWeight:
    if not (weight.data.data_ptr() | weight.scales.data_ptr()) % 16:
        return weight
    return QuantizedWeight(weight.format, ready(weight.data), ready(weight.scales), weight.tables)


def _dequantizer(weight: QuantizedWeight, dtype: torch.dtype) -> Kernel:
    return kernel_for(
        WeightSpec("dequantize", weight.data.device, weight.format, Math(dtype, dtype))
    )


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    return _dequantizer(weight, dtype)(weight)


def _adapter_spec(
    kernel: str,
    t: Tensor,
    update: Update,
    is_a: bool,
    math: Math,
    projects: bool = False,
    accumulates: bool = False,
) -> AdapterSpec:
    width, A, masked = t.shape[-1], update.A, is_a and update.mask is not None
    sizes = row_bucket(t.numel() // width), width, t.dtype, A.shape[0], A.dtype
    return AdapterSpec(kernel, t.device, math, *sizes, is_a, masked, projects, accumulates)


def _side(update: Update, is_a: bool) -> tuple[Tensor, Mask | None]:
    """Dropout acts on the input's side only."""
    return (update.A, update.mask) if is_a else (update.B, None)


def _project(t: Tensor, update: Update, is_a: bool, math: Math) -> Tensor:
    factor, mask = _side(update, is_a)
    return kernel_for(_adapter_spec("project", t, update, is_a, math))(
        t, factor, update.scaling, mask
    )


def _outer(
    t: Tensor, low: Tensor, update: Update, is_a: bool, math: Math, projects: bool = False
) -> tuple[Tensor, Tensor]:
    factor, mask = _side(update, is_a)
    spec = _adapter_spec("outer", t, update, is_a, math, projects=projects)
    return kernel_for(spec)(t, low, factor, update.scaling, mask)


def _expander(out: Tensor, update: Update, is_a: bool, math: Math, accumulates: bool) -> Kernel:
    return kernel_for(_adapter_spec("expand", out, update, is_a, math, accumulates=accumulates))


def _dense_product(
    out: Tensor, x: Tensor, transposed: bool, dense: Tensor, start: Tensor | None
) -> None:
    """out = start + x W^T or x W, where `start` is nothing, a bias or `out` itself."""
    dense = dense if transposed else dense.T
    x, target = x.detach().view(-1, dense.shape[0]), out.data.view(-1, dense.shape[1])
    if start is not None:
        start = target if start is out else start.detach().to(out.dtype)
    options: dict[str, Any] = {"out": target}
    if out.dtype != x.dtype:
        if unsupported_gpu(out.device):  # no 16-bit product with a float32 result there
            target.copy_(x @ dense) if start is None else torch.add(start, x @ dense, out=target)
            return
        options["out_dtype"] = out.dtype
        start = None if start is None else start.expand_as(target)
    if start is None:
        torch.mm(x, dense, **options)
    else:
        torch.addmm(start, x, dense, **options)


def product(
    out: Tensor,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    update: Update | None,
    math: Math,
    transposed: bool = False,
    low: Tensor | None = None,
) -> None:
    """Writes the layer's output; or if transposed, with dY for x and scaling dY B for low, dX."""
    compute, out_dtype, device = math.compute, out.dtype, x.device
    if out_dtype != compute and out_dtype != torch.float32:
        wide = torch.empty_like(out, dtype=torch.float32)
        product(wide, x, weight, bias, update, math, transposed, low)
        out.data.copy_(wide)
        return

    inputs = x if x.dtype == compute else x.detach().to(compute)
    A, B, scaling, mask = update or (None, None, 0.0, None)
    # Going back, the mask falls on the adapter's term after its product, so that cannot be fused.
    rank, factor_dtype = (0, None) if A is None or (transposed and mask) else (A.shape[0], A.dtype)
    rows, bias_dtype = row_bucket(x.numel() // x.shape[-1]), None if bias is None else bias.dtype
    given_low = rank > 0 and (transposed or mask is not None)
    sizes = weight.format, math, rank, factor_dtype, rows
    options = out_dtype, bias_dtype, transposed, given_low
    fused = kernel_for(WeightSpec("multiply", device, *sizes, *options))
    # torch's own product serves only where no kernel can dequantize either.
    is_fused = fused.backend != "torch" or _dequantizer(weight, compute).backend == "torch"
    if is_fused and (update is None or rank):
        if given_low and low is None and update is not None:
            low = _project(x, update, True, math)
        fused(out, inputs, weight, bias, A, B, scaling, low)
        return

    multiply_by = partial(_dense_product, out, inputs, transposed)
    if update is None:
        return multiply_by(dequantize(weight, compute), bias)
    # A float32 result keeps more of a small adapter than a 16-bit weight would.
    if mask is None and out_dtype != torch.float32:
        fold = kernel_for(WeightSpec("fold", device, *sizes))
        if fold.backend != "torch":
            return multiply_by(fold(weight, A, B, scaling), bias)

    term = _project(x, update, True, math) if low is None else low, *_side(update, transposed)
    # Writing the term first saves a pass over an output too large for the cache. Otherwise it goes
    # last: with a bias or few tiles, cuBLAS rounds differently when it accumulates.
    if not is_fused and bias is None and 2 * out.nbytes > hardware(device).l2_bytes:
        _expander(out, update, transposed, math, accumulates=False)(out, *term)
        return multiply_by(dequantize(weight, compute), out)
    if is_fused:
        fused(out, inputs, weight, bias, None, None, 0.0, None)
    else:
        multiply_by(dequantize(weight, compute), bias)
    _expander(out, update, transposed, math, accumulates=True)(out, *term)


def gradients(
    dy: Tensor,
    x: Tensor | None,
    x_dtype: torch.dtype,
    weight: QuantizedWeight,
    update: Update | None,
    math: Math,
    wanted: Wanted,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dX, dA and dB. x is needed only for the last two."""
    dx = dA = dB = back = None
    if update is not None and x is not None:
        # Each gradient needs the other side's projection. The wider side is read once for both.
        if dy.shape[-1] >= x.shape[-1]:
            dB, back = _outer(
                dy, _project(x, update, True, math), update, False, math, projects=True
            )
            dA = _outer(x, back, update, True, math)[0] if wanted.A else None
        else:
            back = _project(dy, update, False, math)
            dA, forth = _outer(x, back, update, True, math, projects=True)
            dB = _outer(dy, forth, update, False, math)[0] if wanted.B else None
    if wanted.x:
        if update is not None and back is None:
            back = _project(dy, update, False, math)
        dx = dy.new_empty((*dy.shape[:-1], weight.format.in_features), dtype=x_dtype)
        product(dx, dy, weight, None, update, math, transposed=True, low=back)
    return dx, dA if wanted.A else None, dB if wanted.B else None
