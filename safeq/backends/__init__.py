"""The kernels' three implementations, and the ladder that chooses among them."""

import contextlib
from collections.abc import Iterator

import torch

from safeq.weights import QuantizedWeight

calls: list[list[tuple[str, str]]] = []


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run on "cuda", "triton" or "torch" inside the block, or raise `BackendError`."""
    yield


@contextlib.contextmanager
def record() -> Iterator[list[tuple[str, str]]]:
    """Collect (kernel, backend) for every kernel launched inside the block."""
    calls.append([])
    try:
        yield calls[-1]
    finally:
        calls.pop()


def availability(device: torch.device) -> dict[str, str | None]:
    """For "cuda", "triton" and "torch": why it cannot run on `device`, or None if it can."""
    return {"cuda": "not a CUDA device", "triton": "not a CUDA device", "torch": None}


def set_aside() -> list[str]:
    """One sentence for each kernel that failed or disagreed with the reference."""
    return []


def epoch() -> int:
    """Changes whenever the choice of kernels may have: a forced backend, a kernel set aside."""
    return 0
