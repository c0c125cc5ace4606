"""The operands that an operation takes, and the dtypes that it computes in.

Kernels take addresses, so they check nothing themselves.
"""

from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.specs import ComputeDtypes

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_UNIFORM = {dtype: ComputeDtypes.uniform(dtype) for dtype in FLOATS}  # quicker to find than to make
_TAKEN = "safeq takes bfloat16, float16 or float32"
_CAST_TO_STORAGE = (
    ". If the caller casts it to the dtype of this layer's .weight, name the layer in "
    "llm_int8_skip_modules"
)


def refuse(name: str, t: Tensor, shape: str, device: torch.device) -> Exception:
    if not isinstance(t, Tensor):
        return TypeError(f"{name} is a {type(t).__name__}, not a tensor")
    if t.dtype not in FLOATS:
        cast = name == "the input" and t.dtype in (torch.uint8, torch.int8)
        return TypeError(f"{name} is {t.dtype}; {_TAKEN}{_CAST_TO_STORAGE if cast else ''}")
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


def autocast_state(device_type: str) -> tuple[torch.dtype, bool]:
    """What `dtypes_of` reads while autocast is on."""
    return torch.get_autocast_dtype(device_type), torch.is_autocast_enabled()


def dtypes_of(
    x: torch.dtype, compute: torch.dtype | None, adapter: torch.dtype | None, device_type: str
) -> tuple[ComputeDtypes, torch.dtype]:
    """The compute dtypes and the result's, by peft's and bitsandbytes' rules.

    `adapter` is the dtype of A and B, if there are any.
    """
    if torch.is_autocast_enabled(device_type):
        autocast, on_cuda = autocast_state(device_type)
        # peft casts the adapter's term to the base's dtype unless CUDA's autocast is on.
        promotes = adapter is not None and x != autocast and on_cuda
        dtypes = _UNIFORM.get(autocast) or ComputeDtypes.uniform(autocast)
        return dtypes, torch.float32 if promotes else x
    compute = compute or x
    # Only adapters that are float16 themselves pass through it: others' gradients would underflow.
    if compute == torch.float16 and adapter not in (None, torch.float16):
        return ComputeDtypes(compute, compute, compute, torch.float32), x
    return _UNIFORM.get(compute) or ComputeDtypes.uniform(compute), x
