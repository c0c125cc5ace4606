"""Errors for operands that do not fit. Kernels take addresses, so they check nothing themselves."""

from typing import Any

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.ops.precision import FLOATS

_TAKEN = "safeq takes bfloat16, float16 or float32"


def refuse(name: str, t: Tensor, shape: str, device: torch.device) -> Exception:
    if not isinstance(t, Tensor):
        return TypeError(f"{name} is a {type(t).__name__}, not a tensor")
    if t.dtype not in FLOATS:
        return TypeError(f"{name} is {t.dtype}; {_TAKEN}")
    if t.device != device:
        return ValueError(f"{name} is on {t.device}, but the quantized weight is on {device}")
    return ValueError(f"{name} has shape {list(t.shape)}, but the quantized weight needs {shape}")


def refuse_compute_dtype(dtype: torch.dtype) -> Exception:
    return TypeError(f"the compute dtype is {dtype}; {_TAKEN}")


def require(name: str, t: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if t.shape != shape or t.dtype not in FLOATS or t.device != device:
        raise refuse(name, t, str(list(shape)), device)


def require_factors(adapter: Adapter, n: int, k: int, device: torch.device) -> None:
    A, B, shape = adapter.A, adapter.B, adapter.A.shape
    fits = len(shape) == 2 and shape[1] == k and shape[0]
    if not fits or A.dtype not in FLOATS or A.device != device:
        raise refuse("A", A, f"[rank, {k}]", device)
    if B.shape != (n, shape[0]) or B.dtype not in FLOATS or B.device != device:
        raise refuse("B", B, f"[{n}, {shape[0]}]", device)


def require_magnitude(adapter: Adapter, n: int, device: torch.device) -> None:
    magnitude: Any = adapter.magnitude
    if magnitude.shape != (n,) or magnitude.dtype not in FLOATS or magnitude.device != device:
        raise refuse("DoRA's magnitude", magnitude, f"[{n}]", device)
