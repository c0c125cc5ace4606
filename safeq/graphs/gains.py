"""DoRA's gains for a decoding step. They read every weight, and rarely change between two."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import torch

from safeq import ops
from safeq.adapter import Adapter
from safeq.backends.specs import Math
from safeq.graphs.capture import Recorder
from safeq.ops.norms import holder
from safeq.weights import QuantizedWeight


class HeldGains:
    """Buffers that a step's graph reads, and a graph of their own that fills them."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._sources: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Layers take their gains from the buffers. Its first use must be outside a capture."""
        token = holder.set(self._buffer)
        try:
            yield
        finally:
            holder.reset(token)

    def capture(self, recorder: Recorder) -> None:
        def fill() -> None:
            for buffer, compute in self._sources:
                buffer.copy_(compute())

        if self._sources:
            self._graph = recorder.capture(fill)
        self._sources = []

    def refresh(self) -> None:
        if self._graph is not None:
            self._graph.replay()

    def _buffer(self, weight: QuantizedWeight, adapter: Adapter, math: Math) -> torch.Tensor:
        key = weight, math, id(adapter.A), id(adapter.B), id(adapter.magnitude)
        if key not in self._buffers:
            compute = partial(ops.gains, weight, adapter, math)
            token = holder.set(None)
            try:
                self._buffers[key] = compute().clone()
            finally:
                holder.reset(token)
            self._sources.append((self._buffers[key], compute))
        return self._buffers[key]
