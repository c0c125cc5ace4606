"""The operations as users call them, without peft."""

import torch
from torch import Tensor

from safeq import ops
from safeq.backends.adapter import Adapter
from safeq.ops.checks import FLOATS
from safeq.weights import QuantizedWeight


def _weight_of(source: torch.nn.Module | QuantizedWeight) -> QuantizedWeight:
    if isinstance(source, QuantizedWeight):
        return source
    if not isinstance(source, torch.nn.Module):
        raise TypeError(
            f"expected a quantized layer or a QuantizedWeight, not {type(source).__name__}"
        )
    return QuantizedWeight.from_layer(source)


def dequantize(
    source: torch.nn.Module | QuantizedWeight, dtype: torch.dtype | None = None
) -> Tensor:
    """The dense weight of a bitsandbytes layer, a peft layer (with merged adapters only) or a view.

    It equals bitsandbytes' own result, cast to `dtype` if one is given.
    """
    weight = _weight_of(source)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype is {dtype!r}, but must be a floating-point torch.dtype")
    own = weight.format.dtype
    # A float32 value is rounded once either way, so the kernel can write the wanted dtype.
    dense = ops.dequantize(weight, dtype if own == torch.float32 and dtype in FLOATS else own)
    return dense.view(weight.shape).to(dtype or own)


def lora_linear(
    x: Tensor,
    weight: torch.nn.Module | QuantizedWeight,
    A: Tensor | None,
    B: Tensor | None,
    scaling: float | Tensor,
    *,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`x @ W.T + bias + scaling * dropout(x) @ A.T @ B.T`, differentiable in all but W.

    It computes in x's dtype, or in autocast's. With A and B both None there is no adapter.
    A layer given as `weight` is validated on every call, and only its weight is used.
    """
    if A is None and B is None:
        return ops.linear(x, _weight_of(weight), bias, None, None)
    if A is None or B is None:
        raise ValueError("an adapter needs both A and B; pass None for both to go without one")
    adapter = Adapter(A, B, scaling, dropout)  # type: ignore[arg-type]
    return ops.linear(x, _weight_of(weight), bias, adapter, None)
