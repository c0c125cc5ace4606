"""Fast, validated LoRA on bitsandbytes-quantized weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safeq import pickles

if TYPE_CHECKING:
    from safeq import experts, nn
    from safeq.backends import use_backend
    from safeq.diagnosis import check
    from safeq.errors import BackendError, QuantStateError
    from safeq.functional import dequantize, lora_linear
    from safeq.loading import load
    from safeq.merging import merge
    from safeq.patching import patch, unpatch
    from safeq.report import Finding, Report
    from safeq.weights import QuantizedWeight

__version__ = "0.5.0"

__all__ = [
    "BackendError",
    "Finding",
    "QuantStateError",
    "QuantizedWeight",
    "Report",
    "check",
    "dequantize",
    "experts",
    "load",
    "lora_linear",
    "merge",
    "nn",
    "patch",
    "unpatch",
    "use_backend",
]

# Names load on first use: importing peft takes seconds, and bitsandbytes may initialize CUDA.
_MODULES = {
    "BackendError": "errors",
    "Finding": "report",
    "QuantStateError": "errors",
    "QuantizedWeight": "weights",
    "Report": "report",
    "check": "diagnosis",
    "dequantize": "functional",
    "load": "loading",
    "lora_linear": "functional",
    "merge": "merging",
    "patch": "patching",
    "unpatch": "patching",
    "use_backend": "backends",
}

pickles.register()


def __getattr__(name: str) -> Any:
    if name in ("experts", "nn"):
        return import_module(f"safeq.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'safeq' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"safeq.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
