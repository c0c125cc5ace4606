"""The errors that safeq raises on purpose."""


class QuantStateError(ValueError):
    """A weight's quantization state is missing, damaged or contradicts itself.

    `code` names the kind of fault, as listed in docs/errors.md.
    """

    def __init__(
        self,
        layer: str,
        field: str,
        expected: str,
        found: str,
        remedy: str,
        code: str = "invalid-state",
    ) -> None:
        # Passing every argument on lets the error be pickled, and so cross processes.
        super().__init__(layer, field, expected, found, remedy, code)
        self.layer = layer
        self.field = field
        self.expected = expected
        self.found = found
        self.remedy = remedy
        self.code = code

    @property
    def problem(self) -> str:
        """What is wrong, without the layer's name and the remedy."""
        return f"{self.field}: expected {self.expected}, found {self.found}."

    def __str__(self) -> str:
        place = f" in {self.layer}" if self.layer else ""
        return f"Bad quantization state{place}. {self.problem} {self.remedy}"


class CheckpointError(OSError):
    """A checkpoint cannot be read, or its converted copy cannot be written."""


class BackendError(RuntimeError):
    """The backend chosen with `use_backend` or `SAFEQ_BACKEND` cannot run."""
