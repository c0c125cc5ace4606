"""A timer holds a step's `results`, and `sample` gives microseconds a step."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Protocol

import torch

Results = list[list[torch.Tensor]]  # for each layer of a stack
Step = Callable[[], Results]


class Timer(Protocol):
    results: Results

    def sample(self) -> float: ...


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def stopwatch(work: Callable[[], object], device: torch.device) -> float:
    """Microseconds until the device has finished `work`."""
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return (time.perf_counter() - start) * 1e6


class HostTimer:
    """The time until the step returns: all of it on a CPU, only the launches on a GPU."""

    SAMPLE_SECONDS = 0.03

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, self.device = step, device
        self.results = step()

    def sample(self) -> float:
        times: list[float] = []
        while sum(times) < self.SAMPLE_SECONDS:
            start = time.perf_counter()
            self.step()
            times.append(time.perf_counter() - start)
            synchronize(self.device)
        return statistics.median(times) * 1e6


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class ReplayTimer:
    """GPU time with no host in it: the step replayed as a CUDA graph."""

    SAMPLE_US = 2000

    def __init__(self, step: Step) -> None:
        stream = _capture_stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step()  # cuBLAS sets up a workspace for each stream, which it cannot do in a capture
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.results = step()
        for result in self.results[-1]:
            result.fill_(torch.nan)  # a launch that the capture missed leaves this behind
        self.replays = 1
        self.graph.replay()
        self.first = True

    def sample(self) -> float:
        if self.first:
            self.first = False
            self.replays = max(1, round(self.SAMPLE_US / self.sample()))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self.graph.replay()  # takes the GPU over from the last process, and lets the host run ahead
        start.record()
        for _ in range(self.replays):
            self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self.replays


class KernelTimer:
    """GPU time of a step that cannot be captured: the sum of its kernels, without the gaps.

    The profiler slows every later launch of its process, and is slow itself, so it runs once.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.results = step()

    @functools.cached_property
    def _total(self) -> float:
        self.step()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.step()
            torch.cuda.synchronize()
        on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        if not on_gpu:
            raise RuntimeError("the profiler saw no kernel")
        return sum(event.time_range.elapsed_us() for event in on_gpu)

    def sample(self) -> float:
        return self._total
