"""Limits on memory: a meter that counts live tensors to the byte, and CUDA's own allocator."""

import contextlib
import gc
import math
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from safeq.backends import memory
from safeq.blocks import budget
from safeq.blocks.history import tensors_in


class CountingMeter(TorchDispatchMode):
    """It sees what is allocated while it is entered, and has CUDA's counters."""

    def __init__(self, limit=2**40, turnover=True):
        super().__init__()
        self.limit, self.used, self.peak = limit, 0, 0
        self.turnover = 0 if turnover else math.nan
        self._counted = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            given = {t.untyped_storage().data_ptr() for t in tensors_in(args)}
            for tensor in tensors_in(result):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in given and id(storage) not in self._counted:
                    self._allocate(storage)
        return result

    def _allocate(self, storage):
        size = storage.nbytes()
        if self.used + size > self.limit:
            raise torch.OutOfMemoryError(f"{self.used:,} + {size:,} is over {self.limit:,}")
        self.used, self.turnover = self.used + size, self.turnover + size
        self.peak = max(self.peak, self.used)
        self._counted.add(id(storage))
        weakref.finalize(storage, self._free, id(storage), size)

    def _free(self, key, size):
        self._counted.remove(key)
        self.used -= size

    def read(self, share):
        return memory.Reading(self.used, self.peak, self.turnover, share * self.limit - self.used)

    def release(self):
        pass


class FixedMeter:
    """Always shows the same room, so that everything fits or nothing does."""

    def __init__(self, room=math.inf):
        self.room = room

    def read(self, share):
        return memory.Reading(0, 0, 0, self.room)

    def release(self):
        pass


@contextlib.contextmanager
def metered(meter):
    """Every device has this meter and no history. safeq does not notice a counting one."""
    with (
        mock.patch.object(memory, "meter_for", lambda device: meter),
        mock.patch.object(budget, "_accounts", weakref.WeakValueDictionary()),
        mock.patch("safeq.private.torch.dispatch_modes", lambda: 0),
        mock.patch("safeq.dedup.stack.dispatch_modes", lambda: 0),
        meter if isinstance(meter, CountingMeter) else contextlib.nullcontext(),
    ):
        yield meter


@contextlib.contextmanager
def allocator_limited_to(size):
    """torch may reserve this many bytes on the current GPU. Its cache starts empty."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
