"""The one wrapper around the compiled extensions, which take bare addresses."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from safeq.backends.hardware import log2_or_minus_one
from safeq.backends.specs import Launch, WeightSpec
from safeq.weights import QuantizedWeight
from safeq.weights.format import Layout

# In the order of the enums in csrc/api.h.
_DTYPES = {None: 0, torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_LAYOUTS = get_args(Layout)

Stream = Callable[[], int]  # gives the handle to launch on


class Tile(NamedTuple):
    features: int = 0
    tokens: int = 0
    warps: int = 0


class Variant(NamedTuple):
    tile: Tile = Tile()
    splits: int = 1  # blocks that share one tile's sum
    low_parts: int = 1  # likewise for x A^T; 0 if it needs no memory


def _format(extension: ModuleType, spec: WeightSpec) -> Any:
    kind, n, k, _, blocksize, nested_blocksize, layout = spec.format
    shifts = log2_or_minus_one(blocksize), log2_or_minus_one(nested_blocksize)
    return extension.Format(8 if kind == "int8" else 4, n, k, *shifts, _LAYOUTS.index(layout))


def _product(extension: ModuleType, spec: WeightSpec, variant: Variant) -> Any:
    dtypes = spec.math.compute, spec.bias_dtype, spec.out_dtype, spec.factor_dtype
    return extension.Product(
        _format(extension, spec), spec.transposed, *(_DTYPES[dtype] for dtype in dtypes),
        spec.rank, variant.low_parts, spec.projects, *variant.tile, variant.splits,
    )  # fmt: skip


def _addresses(weight: QuantizedWeight) -> tuple[int, int, int]:
    tables = weight.tables
    return (
        weight.data.data_ptr(),
        weight.scales.data_ptr(),
        0 if tables is None else tables.data_ptr(),
    )


def _dequantize(extension: ModuleType, spec: WeightSpec, _: Variant, stream: Stream) -> Launch:
    (_kind, n, k, *_rest), device, dtype = spec.format, spec.device, spec.math.compute
    run = _format(extension, spec).dequantize

    def launch(weight: QuantizedWeight) -> Tensor:
        out = torch.empty(n, k, dtype=dtype, device=device)
        run(*_addresses(weight), out.data_ptr(), _DTYPES[dtype], stream())
        return out

    return launch


def _fold(extension: ModuleType, spec: WeightSpec, variant: Variant, stream: Stream) -> Launch:
    (_, n, k, *_), device, dtype = spec.format, spec.device, spec.math.compute
    run = _product(extension, spec, variant).fold

    def launch(weight: QuantizedWeight, A: Tensor, B: Tensor, scaling: float) -> Tensor:
        out = torch.empty(n, k, dtype=dtype, device=device)
        run(*_addresses(weight), out.data_ptr(), A.data_ptr(), B.data_ptr(), scaling, stream())
        return out

    return launch


def _multiply(extension: ModuleType, spec: WeightSpec, variant: Variant, stream: Stream) -> Launch:
    (_, n, k, *_), device = spec.format, spec.device
    depth, width = (n, k) if spec.transposed else (k, n)
    run = _product(extension, spec, variant).multiply
    # For each row, one allocation holds the projection's parts and then the splits' sums.
    low_size = variant.low_parts * spec.rank if spec.projects else 0
    scratch_size = low_size + (variant.splits * width if variant.splits > 1 else 0)

    def launch(
        out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        A: Tensor | None, B: Tensor | None, scaling: float, low: Tensor | None,
    ) -> None:  # fmt: skip
        rows, start = x.numel() // depth, 0
        if scratch_size:
            scratch = torch.empty(rows * scratch_size, dtype=torch.float32, device=device)
            start = scratch.data_ptr()
        run(
            rows, *_addresses(weight), x.data_ptr(), 0 if bias is None else bias.data_ptr(),
            out.data_ptr(), 0 if A is None else A.data_ptr(), 0 if B is None else B.data_ptr(),
            scaling, start if low is None else low.data_ptr(), start + 4 * rows * low_size,
            stream(),
        )  # fmt: skip

    return launch


def bind(extension: ModuleType, spec: WeightSpec, variant: Variant, stream: Stream) -> Launch:
    launcher = {"dequantize": _dequantize, "fold": _fold, "multiply": _multiply}[spec.kernel]
    return launcher(extension, spec, variant, stream)
