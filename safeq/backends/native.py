"""The one wrapper around the compiled extensions, which take bare addresses."""

from types import ModuleType
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.device import stream_of
from safeq.backends.launch import ALIGNMENT, Activation, Launch
from safeq.backends.specs import Launcher, ceil_div, log2_or_minus_one
from safeq.backends.specs.weight import WeightSpec
from safeq.weights import QuantizedWeight
from safeq.weights.format import Layout

# In the order of the enums in csrc/api.h.
DTYPES = {None: 0, torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_LAYOUTS = get_args(Layout)
_ACTIVATIONS = None, *get_args(Activation)


class Tile(NamedTuple):
    features: int = 0
    tokens: int = 0
    warps: int = 0


class Variant(NamedTuple):
    tile: Tile = Tile()
    splits: int = 1  # split-K: blocks that share one tile's sum
    xa_splits: int = 1  # likewise for x A^T; 0 if it needs no memory


def format_of(extension: ModuleType, spec: WeightSpec) -> Any:
    form = spec.format
    return extension.Format(
        form.bits,
        form.out_features,
        form.in_features,
        log2_or_minus_one(form.blocksize),
        log2_or_minus_one(form.nested_blocksize),
        _LAYOUTS.index(form.layout),
    )


def _bound(extension: ModuleType, spec: WeightSpec, variant: Variant) -> Any:
    dtypes = spec.dtypes.input, spec.bias_dtype, spec.out_dtype, spec.factor_dtype
    return extension.Matmul(
        format_of(extension, spec), spec.transposed, *(DTYPES[dtype] for dtype in dtypes),
        spec.rank, variant.xa_splits, spec.projects, *variant.tile, variant.splits,
    )  # fmt: skip


def _address(t: Tensor | None) -> int:
    return 0 if t is None else t.data_ptr()


def addresses(weight: QuantizedWeight) -> tuple[int, int, int]:
    return weight.data.data_ptr(), weight.scales.data_ptr(), _address(weight.tables)


def _dequantize(extension: ModuleType, spec: WeightSpec, _: Variant) -> Launcher:
    device, dtype = spec.profile.device, spec.dtypes.dequantized
    run, stream = format_of(extension, spec).dequantize, stream_of(device)

    def launch(weight: QuantizedWeight) -> Tensor:
        out = torch.empty(weight.shape, dtype=dtype, device=device)
        run(*addresses(weight), out.data_ptr(), DTYPES[dtype], stream())
        return out

    return launch


def _fold(extension: ModuleType, spec: WeightSpec, variant: Variant) -> Launcher:
    device, dtype = spec.profile.device, spec.dtypes.dequantized
    run, stream = _bound(extension, spec, variant).fold, stream_of(device)
    dithers = spec.dithers

    def launch(weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        out = torch.empty(weight.shape, dtype=dtype, device=device)
        factors = adapter.A.data_ptr(), adapter.B.data_ptr()
        run(*addresses(weight), out.data_ptr(), *factors, adapter.scaling, dithers, stream())
        return out

    return launch


def _matmul(extension: ModuleType, spec: WeightSpec, variant: Variant) -> Launcher:
    device, x_width = spec.profile.device, spec.x_width
    bound, stream = _bound(extension, spec, variant), stream_of(device)
    dense_run = bound.matmul
    # For each row, one allocation holds the splits of xa and then those of the result.
    xa_size = variant.xa_splits * spec.rank if spec.projects else 0
    scratch_size = xa_size + (variant.splits * spec.out_width if variant.splits > 1 else 0)

    def matmul(launch: Launch) -> None:
        x, [(out, weight, bias, adapter, xa, _)], groups, _ = launch
        run, rows, tables, start = dense_run, x.numel() // x_width, weight.tables, 0
        if groups is not None:
            run = bound.grouped(
                groups.size, len(out) // rows, groups.experts.data_ptr(), _address(groups.order),
                _address(groups.offsets), *((0, 0, 0) if adapter is None else adapter.B.stride()),
            ).matmul  # fmt: skip
            rows = len(out)
        if scratch_size:
            scratch = torch.empty(rows * scratch_size, dtype=torch.float32, device=device)
            start = scratch.data_ptr()
        A, B, scaling = (
            (adapter.A.data_ptr(), adapter.B.data_ptr(), adapter.scaling) if adapter else (0, 0, 0)
        )
        # Spelled out, since each Python call here costs a short batch a few percent.
        run(
            rows, weight.data.data_ptr(), weight.scales.data_ptr(),
            0 if tables is None else tables.data_ptr(), x.data_ptr(),
            0 if bias is None else bias.data_ptr(), out.data_ptr(), A, B, scaling,
            start if xa is None else xa.data_ptr(), start + 4 * rows * xa_size, stream(),
        )  # fmt: skip

    return matmul


def _shared_scratch(spec: WeightSpec, variant: Variant) -> tuple[list[tuple[int, int]], int]:
    """Where each segment's splits of xa and of the result start, and their end, in bytes a row."""
    starts: list[tuple[int, int]] = []
    end = 0

    def take(floats: int) -> int:
        nonlocal end
        start, end = end, end + ceil_div(4 * floats, ALIGNMENT) * ALIGNMENT
        return start

    for own in spec.each():
        xa = take(variant.xa_splits * own.rank if own.projects else 0)
        if spec.transposed and starts:
            starts.append((xa, starts[0][1]))
        else:
            starts.append((xa, take(variant.splits * own.out_width if variant.splits > 1 else 0)))
    return starts, end


def _shared_matmul(extension: ModuleType, spec: WeightSpec, variant: Variant) -> Launcher:
    device, each, stream = spec.profile.device, spec.each(), stream_of(spec.profile.device)
    matmuls = [_bound(extension, own, variant) for own in each]
    run = extension.Launch(matmuls, _ACTIVATIONS.index(spec.activation)).matmul
    x_width, (starts, scratch_size) = each[0].x_width, _shared_scratch(spec, variant)

    def matmul(launch: Launch) -> None:
        x, operands, start = launch.x, [], 0
        rows, inputs = x.numel() // x_width, x.data_ptr()
        if scratch_size:
            scratch = torch.empty(rows * scratch_size, dtype=torch.uint8, device=device)
            start = scratch.data_ptr()
        for i, (out, weight, bias, adapter, xa, own) in enumerate(launch.segments):
            xa_at, partial_at = starts[i]
            tables, A, B, scaling = weight.tables, 0, 0, 0.0
            if adapter is not None:
                A, B, scaling = adapter.A.data_ptr(), adapter.B.data_ptr(), adapter.scaling
            operands.append((
                weight.data.data_ptr(), weight.scales.data_ptr(),
                0 if tables is None else tables.data_ptr(),
                inputs if own is None else own.data_ptr(),
                0 if bias is None else bias.data_ptr(), out.data_ptr(), A, B, scaling,
                start + rows * xa_at if xa is None else xa.data_ptr(), start + rows * partial_at,
            ))  # fmt: skip
        run(rows, operands, stream())

    return matmul


def bind(extension: ModuleType, spec: WeightSpec, variant: Variant) -> Launcher:
    if spec.segments:
        return _shared_matmul(extension, spec, variant)
    if spec.kernel == "matmul":
        return _matmul(extension, spec, variant)
    return (_fold if spec.kernel == "fold" else _dequantize)(extension, spec, variant)
