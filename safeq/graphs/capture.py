"""The seam to CUDA: the only module here that knows about graphs, streams and memory pools."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from safeq.graphs.ledger import NotReplayable

# CUDA allows one capture at a time in a process.
LOCK = threading.RLock()

# After an invalidated capture torch's allocators may still point at the graph object.
_wrecks: list[torch.cuda.CUDAGraph] = []


class Graph(Protocol):
    def replay(self) -> None: ...


class Recorder:
    """Captures graphs that share one memory pool.

    They may replay in any order, one at a time, because nothing in the pool outlives a replay:
    a captured function writes its results to buffers that were allocated outside.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # No eager work runs on this stream, so its cuBLAS workspace lies in the pool too, and
        # stays valid when torch frees workspaces.
        self._stream = torch.cuda.Stream(device)
        self._last_stream = torch.cuda.current_stream(device)
        self._pool: Any = None
        self.generator = torch.cuda.default_generators[device.index]

    def capture(self, function: Callable[[], object]) -> Graph:
        """Record `function`'s kernels without running them."""
        with LOCK, _collector_paused(), torch.cuda.device(self.device):
            if self._pool is None:
                self._open_pool()
            return self._record(function)

    def _open_pool(self) -> None:
        """A pool dies with its last graph and cannot be used again, so one graph keeps it."""
        self._pool = torch.cuda.graph_pool_handle()
        self._keeper = self._record(torch.empty(1, device=self.device).zero_, recovers=False)

    def _record(self, function: Callable[[], object], recovers: bool = True) -> Graph:
        graph = torch.cuda.CUDAGraph()
        # capture_begin rewrites the random state that replays still in flight are reading.
        with self.aside():
            # Other threads (NCCL's watchdog, a data loader's pinning) may keep using CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError as error:
                    if recovers:
                        self._recover(graph)
                    cause = str(error.__context__ or error).partition("\n")[0]
                    raise NotReplayable(f"CUDA refused the capture: {cause}") from None
        self.follow()
        return graph

    def _recover(self, graph: torch.cuda.CUDAGraph) -> None:
        """Finish what capture_end skips when it raises, and leave the pool and stream behind."""
        _wrecks.append(graph)
        with contextlib.suppress(RuntimeError):  # newer versions of torch have done it
            torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
        self._stream = torch.cuda.Stream(self.device)
        self._open_pool()  # only a capture that ends well takes the generator out of capture mode

    def follow(self) -> None:
        """Order the current stream after the last use of the graphs and their buffers."""
        current = torch.cuda.current_stream(self.device)
        if current != self._last_stream:
            current.wait_stream(self._last_stream)
            self._last_stream = current

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Launch after the work queued so far, on a stream that only `follow` waits for."""
        self.follow()
        with torch.cuda.stream(self._stream):
            self.follow()
            yield


def recorder_for(device: torch.device) -> Recorder:
    if device.type != "cuda":
        raise NotReplayable(f"the model is on {device.type}, and graphs need a CUDA device")
    return Recorder(device)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Destroying a graph, as the garbage collector might, invalidates a capture under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
