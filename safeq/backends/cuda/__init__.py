"""The CUDA backend: `safeq._C`."""

import functools
import importlib
import warnings
from pathlib import Path
from types import ModuleType

from torch.nn.functional import pad

from safeq.backends import native
from safeq.backends.adapter import Adapter
from safeq.backends.cuda.tuning import GEMV_TILES, K_STEP, choose, code_of
from safeq.backends.device import DeviceProfile, selected
from safeq.backends.launch import Segment
from safeq.backends.specs import Launcher
from safeq.backends.specs.weight import WeightSpec

__all__ = ["KERNELS", "SHARED_KERNELS", "bind", "choose", "code_of", "unavailable"]

KERNELS: tuple[str, ...] = ("dequantize", "fold", "matmul")
SHARED_KERNELS: tuple[str, ...] = ("matmul",)
_FAILURE_NOTE = Path(__file__).parents[2] / "cuda_build_failure.txt"


def _extension() -> ModuleType:
    return importlib.import_module("safeq._C")


def _build_failure() -> str | None:
    """What setup.py left in the extension's place. pip shows no output of a build that goes on."""
    return _FAILURE_NOTE.read_text(encoding="utf-8") if _FAILURE_NOTE.is_file() else None


def _release(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _fault(profile: DeviceProfile) -> str | None:
    """Why kernels that were built do not run on a GPU that safeq supports."""
    extension = _extension()
    try:
        with selected(profile.device):
            extension.compiled_architecture()
    except RuntimeError as error:
        built, driver = extension.built_version(), extension.driver_version()
        # A driver runs compiled code of its own major release, and PTX of no later release at all.
        if driver // 1000 < built // 1000 or (driver < built and "PTX" in str(error)):
            return (
                f"the CUDA kernels were built with {_release(built)}, but the driver supports only "
                f"{_release(driver)}; update it, or reinstall safeq with an nvcc no newer than that"
            )
        if "no kernel image" in str(error):
            return (
                f"the CUDA kernels were not built for this GPU; reinstall safeq with "
                f"SAFEQ_CUDA_ARCHS={profile.capability}"
            )
        return f"the CUDA kernels do not load: {error}"
    return None


@functools.cache
def unavailable(profile: DeviceProfile, forced: bool) -> str | None:
    failure = _build_failure()
    if reason := profile.unsupported_gpu:
        # An image is often built and checked on a machine without a GPU.
        return f"{reason}; also, {failure}" if failure and profile.is_cpu else reason
    try:
        fault = failure or _fault(profile)
    except ModuleNotFoundError:
        return "safeq was installed without nvcc; reinstall it with nvcc on the PATH"
    except ImportError as error:
        fault = f"the CUDA kernels do not load: {error}"
    if fault and not forced:
        message = f"safeq: {fault.rstrip('.')}. The next backend takes over."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return fault


def _padded(adapter: Adapter) -> Adapter:
    """For the kernels that load eight ranks at once. Zeros change no sum."""
    if not (extra := -len(adapter.A) % 8):
        return adapter
    A, B = pad(adapter.A.detach(), (0, 0, 0, extra)), pad(adapter.B.detach(), (0, extra))
    return adapter._replace(A=A, B=B)


def _padded_segment(segment: Segment) -> Segment:
    adapter, xa = segment.adapter, segment.xa
    if xa is not None and (extra := -xa.shape[-1] % 8):
        xa = pad(xa, (0, extra))
    return segment._replace(adapter=adapter and _padded(adapter), xa=xa)


def bind(spec: WeightSpec, variant: native.Variant) -> Launcher:
    steps, padded = max(spec.x_width // K_STEP, 1), spec
    if not (variant.tile in GEMV_TILES or spec.groups):
        each = [own._replace(rank=own.rank + -own.rank % 8) for own in spec.each()]
        padded = WeightSpec.shared(each, spec.activation)
    run = native.bind(_extension(), padded, variant._replace(splits=min(variant.splits, steps)))
    if padded == spec:
        return run
    if spec.kernel == "fold":
        return lambda weight, adapter: run(weight, _padded(adapter))
    return lambda launch: run(
        launch._replace(segments=tuple(map(_padded_segment, launch.segments)))
    )
