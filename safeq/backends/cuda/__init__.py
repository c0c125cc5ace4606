"""The CUDA backend: the one wrapper around `safeq._C`, which takes bare addresses."""

import functools
import importlib
from types import ModuleType
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeq.backends.cuda.tuning import FEW_ROWS_TILES, STEP, Variant, choose
from safeq.backends.hardware import current_stream, log2_or_minus_one, unsupported_gpu
from safeq.backends.specs import Launch, WeightSpec
from safeq.weights import QuantizedWeight
from safeq.weights.format import Layout

__all__ = ["KERNELS", "bind", "choose", "unavailable"]

KERNELS: tuple[str, ...] = ("dequantize", "fold", "multiply")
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


def _native_format(spec: WeightSpec) -> Any:
    kind, n, k, _, blocksize, nested_blocksize, layout = spec.format
    shifts = log2_or_minus_one(blocksize), log2_or_minus_one(nested_blocksize)
    return _extension().Format(8 if kind == "int8" else 4, n, k, *shifts, _LAYOUTS.index(layout))


def _native_product(spec: WeightSpec, variant: Variant, projects: bool = False) -> Any:
    dtypes = (
        _DTYPES[d] for d in (spec.math.compute, spec.bias_dtype, spec.out_dtype, spec.factor_dtype)
    )
    return _extension().Product(
        _native_format(spec),
        spec.transposed,
        *dtypes,
        spec.rank,
        variant.low_parts,
        projects,
        *variant.tile,
        variant.splits,
    )


def _address(t: Tensor | None) -> int:
    return 0 if t is None else t.data_ptr()


def _addresses(weight: QuantizedWeight) -> tuple[int, int, int]:
    return weight.data.data_ptr(), weight.scales.data_ptr(), _address(weight.tables)


def _dequantize(spec: WeightSpec, variant: Variant) -> Launch:
    (_, n, k, *_), device, dtype = spec.format, spec.device, spec.math.compute
    run = _native_format(spec).dequantize

    def launch(weight: QuantizedWeight) -> Tensor:
        out = torch.empty(n, k, dtype=dtype, device=device)
        run(*_addresses(weight), out.data_ptr(), _DTYPES[dtype], current_stream(device.index))
        return out

    return launch


def _fold(spec: WeightSpec, variant: Variant) -> Launch:
    (_, n, k, *_), device = spec.format, spec.device
    run = _native_product(spec, variant).fold

    def launch(weight: QuantizedWeight, A: Tensor, B: Tensor, scaling: float) -> Tensor:
        out = torch.empty(n, k, dtype=spec.math.compute, device=device)
        run(
            *_addresses(weight),
            out.data_ptr(),
            A.data_ptr(),
            B.data_ptr(),
            scaling,
            current_stream(device.index),
        )
        return out

    return launch


def _multiply(spec: WeightSpec, variant: Variant) -> Launch:
    (_, n, k, *_), device, index = spec.format, spec.device, spec.device.index
    depth, width = (n, k) if spec.transposed else (k, n)
    projects, splits = (
        bool(spec.rank) and not spec.given_low,
        min(variant.splits, max(depth // STEP, 1)),
    )
    run = _native_product(spec, variant._replace(splits=splits), projects).multiply
    # For each row, one allocation holds the projection's parts and then the splits' sums.
    low_size = variant.low_parts * spec.rank if projects else 0
    scratch_size = low_size + (splits * width if splits > 1 else 0)

    def launch(
        out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        A: Tensor | None, B: Tensor | None, scaling: float, low: Tensor | None,
    ) -> None:  # fmt: skip
        rows, start = x.numel() // depth, 0
        if scratch_size:
            scratch = torch.empty(rows * scratch_size, dtype=torch.float32, device=device)
            start = scratch.data_ptr()
        run(
            rows, *_addresses(weight), x.data_ptr(), _address(bias), out.data_ptr(),
            _address(A), _address(B), scaling,
            _address(low) or start, start + 4 * rows * low_size, current_stream(index),
        )  # fmt: skip

    return launch


def _with_rank_padded(launch: Launch, extra: int) -> Launch:
    """For the kernels that load eight ranks at once. Zeros change no sum."""

    def padded(*arguments: Any) -> Any:
        # Both `fold` and `multiply` take A, B and the scaling; `multiply` then takes `low`.
        at = 1 if isinstance(arguments[0], QuantizedWeight) else 4
        A, B, scaling, *low = arguments[at:]
        A, B = pad(A.detach(), (0, 0, 0, extra)), pad(B.detach(), (0, extra))
        return launch(
            *arguments[:at], A, B, scaling, *(t if t is None else pad(t, (0, extra)) for t in low)
        )

    return padded


def bind(spec: WeightSpec, variant: Variant) -> Launch:
    launcher = {"dequantize": _dequantize, "fold": _fold, "multiply": _multiply}[spec.kernel]
    extra = 0 if variant.tile in FEW_ROWS_TILES else -spec.rank % 8
    launch = launcher(spec._replace(rank=spec.rank + extra), variant)
    return _with_rank_padded(launch, extra) if extra else launch
