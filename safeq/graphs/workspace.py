"""The static buffers and the memory pool that all blocks on one device share."""

import math
import threading
import weakref
from collections.abc import Hashable, Sequence

import torch

from safeq.graphs import capture
from safeq.graphs.arguments import Extra, load_padded
from safeq.private.torch import edit_count


class Workspace:
    """Each role has one storage, which every block and every shape views."""

    def __init__(self, device: torch.device) -> None:
        self.recorder = capture.recorder_for(device)
        self.lock = threading.RLock()
        self._device = device
        self._storage_bytes = 0
        self._storage: dict[Hashable, torch.Tensor] = {}
        self._views: weakref.WeakValueDictionary[Hashable, torch.Tensor]
        self._views = weakref.WeakValueDictionary()
        self._loaded: dict[Hashable, tuple[torch.Tensor, weakref.ref[torch.Tensor], int]] = {}

    def buffer(self, role: Hashable, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        key = role, tuple(shape), dtype
        if (view := self._views.get(key)) is None:
            size = math.prod(shape) * dtype.itemsize
            storage = self._storage.get(role)
            if storage is None or len(storage) < size:
                # Graphs keep an outgrown storage alive, so grow geometrically.
                capacity = max(size, 0 if storage is None else 2 * len(storage))
                storage = torch.zeros(capacity, dtype=torch.uint8, device=self._device)
                self._storage[role] = storage
                self._storage_bytes += capacity
            view = self._views[key] = storage[:size].view(dtype).view(shape).data
        return view

    def load(self, static: torch.Tensor, extra: Extra) -> None:
        """Masks and positions are the same for every block, and are copied once in a pass."""
        tensor, last = extra.tensor, self._loaded.get(extra.role)
        version = edit_count(tensor)
        if not (last and last[0] is static and last[1]() is tensor and last[2] == version):
            load_padded(static, tensor, extra.dims)
            self._loaded[extra.role] = static, weakref.ref(tensor), version

    @property
    def nbytes(self) -> int:
        """At most: an outgrown storage goes with its last graph."""
        return self._storage_bytes + self.recorder.pool_bytes

    def begin_pass(self) -> None:
        self._loaded.clear()
