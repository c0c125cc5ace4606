"""The CUDA backend: `safeq._C`."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch.nn.functional import pad

from safeq.backends import native
from safeq.backends.cuda.tuning import FEW_ROWS_TILES, STEP, choose, code_of
from safeq.backends.hardware import current_stream, unsupported_gpu
from safeq.backends.specs import Launch, WeightSpec
from safeq.weights import QuantizedWeight

__all__ = ["KERNELS", "bind", "choose", "code_of", "unavailable"]

KERNELS: tuple[str, ...] = ("dequantize", "fold", "multiply")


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


def bind(spec: WeightSpec, variant: native.Variant) -> Launch:
    _, n, k, *_ = spec.format
    steps = max((n if spec.transposed else k) // STEP, 1)
    extra = 0 if variant.tile in FEW_ROWS_TILES else -spec.rank % 8
    launch = native.bind(
        _extension(),
        spec._replace(rank=spec.rank + extra),
        variant._replace(splits=min(variant.splits, steps)),
        functools.partial(current_stream, spec.device.index),
    )
    return _with_rank_padded(launch, extra) if extra else launch
