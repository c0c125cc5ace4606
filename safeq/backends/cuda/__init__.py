"""The CUDA backend: the one wrapper around `safeq._C`, which takes bare addresses."""

import functools
import importlib
from types import ModuleType
from typing import get_args

import torch
from torch import Tensor

from safeq.backends.cuda.tuning import Variant, choose
from safeq.backends.hardware import log2_or_minus_one, unsupported_gpu
from safeq.backends.specs import Launch, WeightSpec
from safeq.weights import QuantizedWeight
from safeq.weights.format import Layout

__all__ = ["KERNELS", "bind", "choose", "unavailable"]

KERNELS: tuple[str, ...] = ("dequantize", "multiply")
# In the order of the enums in csrc/api.h.
_DTYPES = {None: 0, torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_LAYOUTS = get_args(Layout)


def _extension() -> ModuleType:
    return importlib.import_module("safeq._C")


@functools.cache
def unavailable(device: torch.device, forced: bool) -> str | None:
    if reason := unsupported_gpu(device):
        return reason
    try:
        with torch.cuda.device(device):
            _extension().compiled_architecture()
    except ModuleNotFoundError:
        return "safeq was installed without nvcc; reinstall it with nvcc on the PATH"
    except (ImportError, RuntimeError) as error:
        return f"safeq._C does not load: {error}"
    return None


def bind(spec: WeightSpec, variant: Variant) -> Launch:
    kind, n, k, _, blocksize, nested_blocksize, layout = spec.format
    native = _extension()
    form = native.Format(
        8 if kind == "int8" else 4, n, k, log2_or_minus_one(blocksize), log2_or_minus_one(nested_blocksize), _LAYOUTS.index(layout)
    )
    device, index, compute = spec.device, spec.device.index, spec.math.compute
    current_stream = torch._C._cuda_getCurrentRawStream

    def dequantize(weight: QuantizedWeight) -> Tensor:
        out, tables = torch.empty(n, k, dtype=compute, device=device), weight.tables
        form.dequantize(
            weight.data.data_ptr(), weight.scales.data_ptr(), 0 if tables is None else tables.data_ptr(),
            out.data_ptr(), _DTYPES[compute], current_stream(index),
        )  # fmt: skip
        return out

    if spec.kernel == "dequantize":
        return dequantize

    depth, width = (n, k) if spec.transposed else (k, n)
    projects = bool(spec.rank) and not spec.given_low
    low_parts, splits = variant.low_parts if projects else 1, min(variant.splits, max(depth // 64, 1))
    dtypes = (_DTYPES[d] for d in (compute, spec.bias_dtype, spec.out_dtype, spec.factor_dtype))
    run = native.Product(form, spec.transposed, *dtypes, spec.rank, low_parts, projects, *variant.tile, splits, variant.prefetch).run
    # One allocation holds the splits' sums and then the projection's parts.
    partial_size = splits * width if splits > 1 else 0
    scratch_size = partial_size + (low_parts * spec.rank if projects else 0)

    def multiply(
        out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        A: Tensor | None, B: Tensor | None, scaling: float, low: Tensor | None,
    ) -> None:  # fmt: skip
        rows, tables, partial = x.numel() // depth, weight.tables, 0
        if scratch_size:
            scratch = torch.empty(rows * scratch_size, dtype=torch.float32, device=device)
            partial = scratch.data_ptr()
        run(
            rows, weight.data.data_ptr(), weight.scales.data_ptr(), 0 if tables is None else tables.data_ptr(),
            x.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr(),
            0 if A is None else A.data_ptr(), 0 if B is None else B.data_ptr(), scaling,
            partial + 4 * rows * partial_size if low is None else low.data_ptr(), partial, current_stream(index),
        )  # fmt: skip

    return multiply
