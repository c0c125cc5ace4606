"""The errors that safeq raises on purpose."""


class QuantStateError(ValueError):
    """A weight's quantization state is missing, damaged or contradicts itself."""


class BackendError(RuntimeError):
    """The backend chosen with `use_backend` or `SAFEQ_BACKEND` cannot run."""
