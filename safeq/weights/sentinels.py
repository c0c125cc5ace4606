"""Noticing arithmetic on packed bytes that raises no version counter.

A moving average of all parameters does that: through `.data`, or with CUDA's `_foreach_lerp_`. It
touches every layer, so a few layers of each model compare their first bytes with a copy.
"""

import ctypes
import math

import torch

from safeq.private.torch import dispatch_modes, transforms_active

# Averaging equal bytes as floats changes only those that read as NaN, about one word in 700.
_BYTES = 1 << 15
_CALLS_BETWEEN_COPIES = 4


class Sentinel:
    """`expected == seen` while the bytes stay as they are. Comparing them calls no Python.

    On a CPU, `seen` is the weight's own memory. A GPU copies there, and nobody waits for it: a copy
    that has not arrived yet shows in a later call.
    """

    def __init__(self, data: torch.Tensor) -> None:
        self._head = self._host = data.view(torch.uint8)[:_BYTES]
        self.calls_left = math.inf
        if data.is_cuda:
            self._host = self._head.cpu().pin_memory()
            self.calls_left = _CALLS_BETWEEN_COPIES
        # Unlike `numpy()`, this leaves the storage resizable, as FSDP needs it.
        self.seen = (ctypes.c_char * len(self._host)).from_address(self._host.data_ptr())
        self.expected = bytearray(self.seen)

    def refresh(self) -> None:
        """Start the next copy, unless something would record it."""
        self.calls_left = _CALLS_BETWEEN_COPIES
        if not (self.in_capture() or dispatch_modes() or transforms_active()):
            self._host.copy_(self._head, non_blocking=True)

    def wait_for_copy(self) -> None:
        if self._head.is_cuda and not self.in_capture():
            self._host.copy_(self._head)

    def in_capture(self) -> bool:
        return self._head.is_cuda and torch.cuda.is_current_stream_capturing()


def sentinel_for(data: torch.Tensor) -> Sentinel | None:
    return Sentinel(data) if data.is_cpu or data.is_cuda else None
