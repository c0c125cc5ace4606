"""The Triton backend. Triton itself is imported when the first kernel is wanted."""

import functools
from typing import Any

import torch

from safeq.backends.hardware import unsupported_gpu
from safeq.backends.specs import Launch, Spec
from safeq.backends.triton.tuning import choose, code_of

__all__ = ["KERNELS", "bind", "choose", "code_of", "unavailable"]

KERNELS: tuple[str, ...] = ("dequantize", "fold", "multiply", "project", "outer", "expand")


@functools.cache
def unavailable(device: torch.device, forced: bool) -> str | None:
    reason = unsupported_gpu(device)
    if reason and not (forced and device.type == "cpu"):
        return reason
    try:
        from triton import knobs
    except ImportError as error:
        return f"Triton does not import: {error}"
    # The interpreter is for tests, so it serves only on request.
    return None if knobs.runtime.interpret else reason


def bind(spec: Spec, variant: Any) -> Launch:
    from safeq.backends.triton.launchers import LAUNCHERS

    return LAUNCHERS[spec.kernel](spec, variant)
