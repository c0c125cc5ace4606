"""The memory that a piece of work adds, for the demo and the benchmarks."""

import ctypes
import platform
import threading
from collections.abc import Callable

import psutil
import torch

SAMPLE_SECONDS = 0.002


def added_memory(work: Callable[[], object], device: torch.device) -> float:
    """The most GiB that `work` holds at once. On a CPU: sampled, and without mapped files."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**30
    process, finished = psutil.Process(), threading.Event()

    def private() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)  # which only Linux counts

    def watch() -> None:
        while not finished.wait(SAMPLE_SECONDS):
            seen.append(private())

    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or `work` could reuse freed memory unseen
    seen = [private()]
    threading.Thread(target=watch).start()
    try:
        work()
    finally:
        finished.set()
    return (max(*seen, private()) - seen[0]) / 2**30
