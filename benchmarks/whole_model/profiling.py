"""Where a call's time goes, on the host and on the GPU."""

import cProfile
import io
import pstats
import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity

ROWS = 30


def profile(function: Callable[[], object], what: str) -> str:
    """Take all timings first: torch's profiler slows every later launch of its process."""
    function()
    function()
    # Otherwise the backward pass runs in a thread that cProfile may not see.
    with cProfile.Profile() as host, torch.autograd.set_multithreading_enabled(False):
        function()
    text = io.StringIO()
    pstats.Stats(host, stream=text).strip_dirs().sort_stats("tottime").print_stats(ROWS)
    kernels = _kernels(function) if torch.cuda.is_initialized() else ""
    return f"{what}\n{kernels}\n{text.getvalue()}"


def _kernels(function: Callable[[], object]) -> str:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as trace:
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        wall = time.perf_counter() - start
    times: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in trace.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            times[event.name()] += event.duration_ns()
            calls[event.name()] += 1
    lines = [f"{calls.total()} kernels, {times.total() / 1e6:.1f} of {wall * 1e3:.1f} ms"]
    for name, ns in times.most_common(ROWS):
        short = name.replace("at::native::", "").replace("(anonymous namespace)::", "")[:150]
        lines.append(
            f"{ns / 1e6:8.2f} ms {calls[name]:6} x {ns / calls[name] / 1e3:7.1f} us {short}"
        )
    return "\n".join(lines)
