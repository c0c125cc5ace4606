"""The Triton backend. Triton itself is imported when the first kernel is wanted."""

import functools
from typing import Any

from safeq.backends.device import DeviceProfile
from safeq.backends.specs import Launcher, Spec
from safeq.backends.triton.tuning import KERNELS, SHARED_KERNELS, choose, code_of

__all__ = ["KERNELS", "SHARED_KERNELS", "bind", "choose", "code_of", "unavailable"]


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
    from safeq.backends.triton.launchers import LAUNCHERS  # it imports Triton, which is optional

    return LAUNCHERS[spec.kernel](spec, variant)
