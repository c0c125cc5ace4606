"""The Triton backend. Triton itself is imported when the first kernel is wanted."""

import functools
from typing import Any

from safeq.backends.interface import Launcher
from safeq.backends.profile import DeviceProfile
from safeq.backends.specs import Spec
from safeq.backends.triton.tuning import choose, code_of

__all__ = ["KERNELS", "bind", "choose", "code_of", "unavailable"]

KERNELS: tuple[str, ...] = (
    *("dequantize", "fold", "multiply", "multiply_int8", "norms"),
    *("project", "outer", "expand"),
    *("gather", "scatter", "combine"),
)


@functools.cache
def unavailable(profile: DeviceProfile, forced: bool) -> str | None:
    reason = profile.unsupported_gpu
    if reason and not (forced and profile.is_cpu):
        return reason
    try:
        from triton import knobs
    except ImportError as error:
        return f"Triton does not import: {error}"
    # The interpreter is for tests, so it serves only on request.
    return None if knobs.runtime.interpret else reason


def bind(spec: Spec, variant: Any) -> Launcher:
    from safeq.backends.triton import (
        adapter_launchers,
        group_launchers,
        rotated_launchers,
        weight_launchers,
    )

    launchers = weight_launchers.LAUNCHERS | adapter_launchers.LAUNCHERS | group_launchers.LAUNCHERS
    return (launchers | rotated_launchers.LAUNCHERS)[spec.kernel](spec, variant)
