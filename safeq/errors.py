"""The errors that safeq raises on purpose, and how it treats those that it catches."""

import itertools
import re
import signal
import traceback
from types import FrameType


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


def let_interrupts_through(error: BaseException) -> None:
    """Raise what a signal handler raised, if `error` is that or wraps it.

    Call it first in a broad `except` clause. A handler runs between any two lines and may raise any
    type, so its exception says nothing about the code that it interrupted.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_handles_signal(frame, caller) for caller, frame in itertools.pairwise(frames)):
        raise error
    inner = error.__context__
    # One that the user's program was handling already has been caught further up.
    if inner is not None and inner.__traceback__ and inner.__traceback__.tb_frame in frames:
        let_interrupts_through(inner)


def _handles_signal(frame: FrameType, caller: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts, but the handler may delete that."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]  # *args
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(value is caller for value in values) or any(
        getattr(handler, "__code__", None) is frame.f_code for handler in handlers
    )


def describe(error: BaseException) -> str:
    """Another library's error in one line: its cause, without the advice that follows it."""
    # Triton's message starts with the kernel's source, and keeps the cause apart.
    text = str(getattr(error, "error_message", None) or error)
    first, *rest = text.strip().splitlines() or [""]
    causes = [line.strip() for line in rest if re.search(r"\b(error|fatal) *:", line)]
    own = f"{type(error).__name__}: {' '.join([first, *causes])[:300]}"
    return f"{own} ({describe(error.__cause__)})" if error.__cause__ else own
