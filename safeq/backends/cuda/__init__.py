"""The CUDA backend: `safeq._C`."""

import functools
import importlib
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from safeq.adapter import Adapter
from safeq.backends import native
from safeq.backends.cuda.tuning import FEW_ROWS_TILES, STEP, choose, code_of
from safeq.backends.interface import Fold, Launcher, Multiply
from safeq.backends.profile import DeviceProfile, selected
from safeq.backends.specs import WeightSpec
from safeq.groups import Groups
from safeq.weights import QuantizedWeight

__all__ = ["KERNELS", "bind", "choose", "code_of", "unavailable"]

KERNELS: tuple[str, ...] = ("dequantize", "fold", "multiply")


def _extension() -> ModuleType:
    return importlib.import_module("safeq._C")


@functools.cache
def unavailable(profile: DeviceProfile, forced: bool) -> str | None:
    if reason := profile.unsupported_gpu:
        return reason
    try:
        with selected(profile.device):
            _extension().compiled_architecture()
    except ModuleNotFoundError:
        return "safeq was installed without nvcc; reinstall it with nvcc on the PATH"
    except (ImportError, RuntimeError) as error:
        return f"safeq._C does not load: {error}"
    return None


def _padded(adapter: Adapter, extra: int) -> Adapter:
    """For the kernels that load eight ranks at once. Zeros change no sum."""
    A, B = pad(adapter.A.detach(), (0, 0, 0, extra)), pad(adapter.B.detach(), (0, extra))
    return adapter._replace(A=A, B=B)


def _padding_fold(fold: Fold, extra: int) -> Fold:
    return lambda weight, adapter: fold(weight, _padded(adapter, extra))


def _padding_multiply(multiply: Multiply, extra: int) -> Multiply:
    def launch(
        out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        xa = None if xa is None else pad(xa, (0, extra))
        multiply(out, x, weight, bias, adapter and _padded(adapter, extra), xa, groups)

    return launch


def bind(spec: WeightSpec, variant: native.Variant) -> Launcher:
    steps = max(spec.x_width // STEP, 1)
    extra = 0 if variant.tile in FEW_ROWS_TILES else -spec.rank % 8
    launch: Any = native.bind(
        _extension(),
        spec._replace(rank=spec.rank + extra),
        variant._replace(splits=min(variant.splits, steps)),
    )
    if not extra:
        return launch
    return (_padding_fold if spec.kernel == "fold" else _padding_multiply)(launch, extra)
