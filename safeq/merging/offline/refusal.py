"""The error for an adapter that cannot be merged into its base."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from safeq.errors import QuantStateError
from safeq.report import Finding

IN_MEMORY = "Load the model and the adapter with peft, and call safeq.merge(model)."


class Unmergeable(QuantStateError):
    """It has the class, and so the exit code, of all else that a checkpoint's content can cause."""

    def __str__(self) -> str:
        place = f"Cannot merge {self.layer}. " if self.layer else ""
        return f"{place}{self.found} {self.remedy}".strip()


def refusal(where: str, problem: str, fix: str = "", code: str = "unmergeable") -> Unmergeable:
    return Unmergeable(where, "adapter", "one that can be merged", problem, fix, code)


def refusal_of(findings: list[Finding]) -> Unmergeable:
    first, more = findings[0], f" and {len(findings) - 1} more" * (len(findings) > 1)
    return refusal((first.where or "the adapter") + more, first.message, first.fix, first.code)


def refuse_errors(findings: Iterable[Finding]) -> None:
    if errors := [finding for finding in findings if finding.severity == "error"]:
        raise refusal_of(errors)


@contextmanager
def refusing(where: str = "") -> Iterator[None]:
    """The steps shared with `safeq.merge` and `safeq.load` raise Python's own classes."""
    try:
        yield
    except QuantStateError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise refusal(where, str(error)) from error
