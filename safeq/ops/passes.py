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
from safeq.backends.specs import Math, row_bucket
from safeq.dropout import Mask
from safeq.ops import choices
from safeq.weights import QuantizedWeight


class Update(NamedTuple):
    """scaling * (x under the mask) A^T B^T; `scaling` includes dropout's 1 / (1 - p)."""

    A: Tensor
    B: Tensor
    scaling: float
    mask: Mask | None
    factors: choices.Factors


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


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    return choices.dequantizer(weight.data.device, weight.format, dtype)(weight)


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
            narrow = torch.mm(x, dense, out=x.new_empty(target.shape))  # `out` keeps autocast away
            torch.add(narrow, 0 if start is None else start, out=target)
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
    A, B, scaling, mask, factors = update or (None, None, 0.0, None, None)
    form = weight.format
    rows = row_bucket(x.numel() // (form.out_features if transposed else form.in_features))
    bias_dtype = None if bias is None else bias.dtype
    fused, fold, decode, project, add_term, write_term = choices.product(
        device, rows, form, math, factors, x.dtype, out_dtype, bias_dtype, transposed
    )
    if project:
        low = project(x, A, scaling, mask)
    if fused and not add_term:
        return fused(out, inputs, weight, bias, A, B, scaling, low)

    multiply_by = partial(_dense_product, out, inputs, transposed)
    term = (low, A, mask) if transposed else (low, B, None)
    if fused:
        fused(out, inputs, weight, bias, None, None, 0.0, None)
    elif fold:
        multiply_by(fold(weight, A, B, scaling), bias)
    elif decode:
        # Writing the term first saves a pass over an output too large for the cache. Otherwise it
        # goes last: with a bias or few tiles, cuBLAS rounds differently when it accumulates.
        if write_term and bias is None and 2 * out.nbytes > hardware(device).l2_bytes:
            write_term(out, *term)
            return multiply_by(decode(weight), out)
        multiply_by(decode(weight), bias)
    if add_term:
        add_term(out, *term)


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
    _, n, k, *_ = weight.format
    if update is not None:
        A, B, scaling, mask, factors = update
        call, outputs = (dy.device, row_bucket(dy.numel() // n), math, factors), (n, dy.dtype)
        # Each gradient needs the other side's projection. The wider side is read once for both.
        if x is None:
            back = choices.projection(*call, outputs)(dy, B, scaling, None) if wanted.x else None
        elif n >= k:
            project, both, last = choices.gradients(*call, outputs, (k, x.dtype), False)
            dB, back = both(dy, project(x, A, scaling, mask), B, scaling, None)
            dA = last(x, back, A, scaling, mask)[0] if wanted.A else None
        else:
            project, both, last = choices.gradients(*call, (k, x.dtype), outputs, True)
            back = project(dy, B, scaling, None)
            dA, forth = both(x, back, A, scaling, mask)
            dB = last(dy, forth, B, scaling, None)[0] if wanted.B else None
    if wanted.x:
        dx = dy.new_empty(*dy.shape[:-1], k, dtype=x_dtype)
        product(dx, dy, weight, None, update, math, True, back)
    return dx, dA if wanted.A else None, dB if wanted.B else None
