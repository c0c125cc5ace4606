"""Fast, validated LoRA on bitsandbytes-quantized weights."""

from safeq.backends import use_backend
from safeq.errors import BackendError, QuantStateError
from safeq.weights import QuantizedWeight

__all__ = ["BackendError", "QuantStateError", "QuantizedWeight", "use_backend"]
