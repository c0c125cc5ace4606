"""What launch shapes are chosen from: a device's properties, never its name."""

import functools
from typing import Any, NamedTuple

import torch


class Hardware(NamedTuple):
    capability: int  # 80 for an A100
    processors: int
    shared_bytes: int  # the most that one block may have
    l2_bytes: int


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # Triton's interpreter; small, so that sums are split there too
        return Hardware(80, 8, 163 << 10, 1 << 16)
    gpu: Any = torch.cuda.get_device_properties(device)
    return Hardware(
        10 * gpu.major + gpu.minor,
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,
        gpu.L2_cache_size,
    )


def unsupported_gpu(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "not a CUDA device"
    if torch.version.hip:
        return "ROCm is not supported"
    capability = hardware(device).capability
    return f"compute capability {capability / 10} is below 8.0" if capability < 80 else None


def current_stream(index: int) -> int:
    """The stream's handle, as torch's own compiled code gets it: the public way takes 3 µs."""
    return torch._C._cuda_getCurrentRawStream(index)


def capturing(device: torch.device) -> bool:
    """Whether the current stream is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def log2_or_minus_one(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
