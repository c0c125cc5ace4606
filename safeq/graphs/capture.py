"""Capturing graphs: the only module here that knows about CUDA's streams and memory pools."""

import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safeq.private.torch import EXTENSION_FILE, stop_allocating_to_pool, stream_handle

# CUDA allows one capture at a time in a process.
LOCK = threading.RLock()

_NON_BLOCKING = 1  # a stream's flag, in CUDA and in HIP

# After an invalidated capture torch's allocators may still point at the graph object.
_wrecks: list[torch.cuda.CUDAGraph] = []


class NotReplayable(Exception):
    """The call must run eagerly. The message is the reason that the report gives."""


class Recorder:
    """Captures graphs that share one memory pool.

    They may replay in any order, one at a time, because nothing in the pool outlives a replay:
    a captured function writes its results to buffers that were allocated outside.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Nothing else runs on this stream, so its cuBLAS workspace lies in the pool too, and
        # stays valid when torch frees workspaces.
        self._stream = own_stream(device)
        self._last_stream = torch.cuda.current_stream(device)
        self._current_handle = stream_handle(device.index)
        self._pool: Any = None
        self.pool_bytes = 0
        self.generator = torch.cuda.default_generators[device.index]

    def capture(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Record `function`'s kernels without running them."""
        with LOCK, _collector_paused(), torch.cuda.device(self.device):
            if self._pool is None:
                self._open_pool()
            before = torch.cuda.memory_reserved()
            graph = self._record(function, self._pool)
            self.pool_bytes += max(torch.cuda.memory_reserved() - before, 0)
            return graph

    def _open_pool(self) -> None:
        """A pool dies with its last graph and cannot be used again, so one graph keeps it."""
        pool = torch.cuda.graph_pool_handle()
        self._keeper = self._record(torch.empty(1, device=self.device).zero_, pool)
        self._pool = pool

    def _record(self, function: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # capture_begin rewrites the random state that replays still in flight are reading.
        with self.aside():
            try:
                # Other threads (NCCL's watchdog, a data loader's pinning) may keep using CUDA.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                function()
            finally:
                # capture_begin allocates, and so can raise before or after the capture opens.
                if torch.cuda.is_current_stream_capturing():
                    self._end(graph, pool)
        self.follow()
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError as error:
            # Finish what capture_end skips when it raises, and leave the pool and stream behind.
            _wrecks.append(graph)
            with contextlib.suppress(RuntimeError):  # newer versions of torch have done it
                stop_allocating_to_pool(self.device.index, pool)
            self._stream = own_stream(self.device)
            if pool == self._pool:
                self._pool = None
                self._open_pool()  # only a capture that ends well resets the generator's mode
            cause = str(error.__context__ or error).partition("\n")[0]
            raise NotReplayable(f"CUDA refused the capture: {cause}") from None

    def follow(self) -> None:
        """Order the current stream after the last use of the graphs and their buffers."""
        if self._current_handle() != self._last_stream.cuda_stream:
            current = torch.cuda.current_stream(self.device)
            current.wait_stream(self._last_stream)
            self._last_stream = current

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Launch after the work queued so far, on a stream that only `follow` waits for."""
        self.follow()
        with torch.cuda.stream(self._stream):
            self.follow()
            yield


def own_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that nobody else has. `torch.cuda.Stream()` hands out the same 32 in turn.

    torch keeps one cuBLAS workspace for each stream's handle, and frees it with any graph that was
    captured there. So the stream is never destroyed, since CUDA would reuse its handle.
    """
    handle = ctypes.c_void_p()
    try:
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # makes the device's context this thread's
            status = _stream_creator()(ctypes.byref(handle), _NON_BLOCKING)
    except (OSError, AttributeError) as error:
        raise NotReplayable(f"the driver's library cannot be loaded: {error}") from None
    if status:
        raise NotReplayable(f"the driver cannot create a stream (error {status})")
    return torch.cuda.ExternalStream(handle.value, device)


def _stream_creator() -> Callable[..., int]:
    """torch's own binding only makes streams that wait for the default one."""
    if torch.version.hip:  # a symbol is also looked up in the libraries that torch links to
        return ctypes.CDLL(EXTENSION_FILE).hipStreamCreateWithFlags
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuStreamCreate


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
