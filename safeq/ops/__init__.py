"""The differentiable operations: check, choose, launch."""

import torch

from safeq import backends
from safeq.adapter import Adapter
from safeq.backends import reference
from safeq.weights import QuantizedWeight


def decode(weight: QuantizedWeight, dtype: torch.dtype) -> torch.Tensor:
    """The dense [out_features, in_features] weight, rounded once from float32."""
    return reference.decode(weight).to(dtype)


def linear(
    x: torch.Tensor,
    weight: QuantizedWeight,
    bias: torch.Tensor | None,
    adapter: Adapter | None,
    compute_dtype: torch.dtype | None,
) -> torch.Tensor:
    """`x @ W.T + bias` plus the adapter's term, under peft's dtype and autocast rules."""
    if not torch.compiler.is_compiling():
        for log in backends.calls:
            log.append(("dequantize", "torch"))
    compute = compute_dtype or x.dtype
    bias = None if bias is None else bias.to(compute)
    y = torch.nn.functional.linear(x.to(compute), decode(weight, compute), bias).to(x.dtype)
    if adapter is None:
        return y
    A, B, scaling, dropout = adapter
    low = torch.nn.functional.dropout(x.to(A.dtype), dropout) @ A.T
    return y + (low @ B.T * scaling).to(y.dtype)


def routes(weight: QuantizedWeight, compute_dtype: torch.dtype | None) -> str:
    """One line on which backend serves this weight at which sizes, and why. Launches nothing."""
    return "torch (not a CUDA device)"
