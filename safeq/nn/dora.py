"""A layer's output under DoRA: `scale * (x W^T + the adapter's term) + bias`.

With several adapters, each DoRA's scale multiplies all that came before it, as in peft.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from safeq import ops
from safeq.backends import dropout
from safeq.backends.adapter import Adapter, join
from safeq.ops.checks import dtypes_of
from safeq.ops.dora import fuses_dora_scale
from safeq.options import Matmul
from safeq.weights import QuantizedWeight

_FEW_ROWS = 64


def are_few(x: Tensor) -> bool:
    """Whether it costs nothing to keep the rows' product in float32, and so round only once."""
    return not torch.compiler.is_compiling() and x.shape[:-1].numel() <= _FEW_ROWS


def dora_output(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, adapters: Sequence[Adapter],
    compute_dtype: torch.dtype | None, matmul: Matmul | None,
) -> Tensor:  # fmt: skip
    """Some of the adapters have a magnitude. Only one that is alone may have dropout."""
    few = are_few(x)
    next_token = few and (x.ndim < 3 or x.shape[-2] == 1)
    if next_token and len(adapters) == 1 and fuses_dora_scale(x, bias, adapters[0]):
        return ops.linear(x, weight, bias, adapters[0], compute_dtype, matmul)
    dtype, device_type = x.dtype, "cuda" if x.is_cuda else x.device.type
    scales: list[Tensor | None] = []
    for adapter in adapters:
        if adapter.magnitude is None:
            scales.append(None)
            continue
        dtypes, usual = dtypes_of(x.dtype, compute_dtype, adapter.A.dtype, device_type)
        scales.append(ops.dora_scale(weight, adapter, dtypes))
        if torch.is_autocast_enabled():  # peft then leaves the result as its arithmetic makes it
            dtype = torch.promote_types(usual, adapter.magnitude.dtype)
    if adapters[0].dropout and scales[0] is not None:
        y = _under_dropout(x, weight, bias, adapters[0], scales[0], compute_dtype, matmul)
        return y.to(dtype)
    return scaled_output(x, weight, bias, adapters, scales, compute_dtype, matmul, dtype, few)


def scaled_output(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, adapters: Sequence[Adapter],
    scales: Sequence[Tensor | None], compute_dtype: torch.dtype | None, matmul: Matmul | None,
    dtype: torch.dtype, in_float32: bool,
) -> Tensor:  # fmt: skip
    """The same for known scales. The adapters up to the first that has one are in the product."""
    fused = 1
    while (scale := scales[fused - 1]) is None:
        fused += 1
    first = adapters[0]._replace(magnitude=None) if fused == 1 else join(adapters[:fused])
    wide = in_float32 or fused < len(adapters)
    z = ops.linear(x, weight, None, first, compute_dtype, matmul, torch.float32 if wide else None)
    if fused == len(adapters):
        return ops.scale(z, scale, bias, dtype)
    z = z * scale
    for adapter, scale in zip(adapters[fused:], scales[fused:], strict=True):
        xa = linear(x.to(adapter.A.dtype), adapter.A).to(adapter.B.dtype)
        z = z + linear(xa, adapter.B, adapter.bias).float() * adapter.scaling
        z = z if scale is None else z * scale
    return (z if bias is None else z + bias).to(dtype)


def _under_dropout(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, adapter: Adapter, scale: Tensor,
    compute_dtype: torch.dtype | None, matmul: Matmul | None,
) -> Tensor:  # fmt: skip
    """peft adds `(scale - 1) * x W^T` for the dropped input, which takes a second product."""
    probability = adapter.dropout
    # Both products need the mask. torch hashes a whole one quickly only on a CPU, outside a graph.
    hashed = x.is_cpu and not torch.compiler.is_compiling()
    mask = dropout.Mask(dropout.draw(x, probability, "hashed" if hashed else "stored"), probability)
    scaled = adapter._replace(B=adapter.B * scale[:, None], mask=mask, magnitude=None)
    y = ops.linear(x, weight, bias, scaled, compute_dtype, matmul)
    if not x.numel():
        return y
    dropped = x * mask.factors(x.reshape(-1, x.shape[-1])).view(x.shape)
    z = ops.linear(dropped, weight, None, None, compute_dtype, matmul)
    return y + ops.scale(z, (scale - 1) / (1 - probability), None, y.dtype)
