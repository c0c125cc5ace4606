"""A device's capabilities, which choose its kernels, and the stream, capture and tracer in use.

Only this file asks what kind of device a `torch.device` is, so tests can choose and compile the
kernels of any card from its profile alone.
"""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safeq.private import torch as private
from safeq.private.dynamo import empty_on_cpu

# Values that plain torch works on at once. On a CPU the float32 steps then stay in the cache; on a
# GPU they stay small beside the result.
CPU_CHUNK, GPU_CHUNK = 2**20, 2**23
PLAIN_TENSORS = (Tensor, torch.nn.Parameter, type(None))


class DeviceProfile(NamedTuple):
    device: torch.device
    kind: Literal["cpu", "nvidia", "rocm", "other"]
    # These defaults serve the emulator and Triton's interpreter: small, so that sums are split.
    capability: int = 80  # of an A100
    sm_count: int = 8
    shared_bytes: int = 163 << 10  # the most that one block may have
    l2_bytes: int = 1 << 16
    memory_bytes_per_second: float = 0  # if known
    # False where torch's 16-bit matmuls take many times as long as its float32 ones.
    fast_16_bit_matmul: bool = True

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def chunk(self) -> int:
        return CPU_CHUNK if self.is_cpu else GPU_CHUNK

    @property
    def unsupported_gpu(self) -> str | None:
        """Why the CUDA and Triton kernels do not run here."""
        if self.kind != "nvidia":
            return "ROCm is not supported" if self.kind == "rocm" else "not a CUDA device"
        if self.capability < 80:
            return f"compute capability {self.capability / 10} is below 8.0"
        return None

    @property
    def widens_matmuls(self) -> bool:
        """Whether torch can multiply 16-bit matrices into a float32 one."""
        return self.unsupported_gpu is None

    @property
    def grouped_matmul_on_device(self) -> bool:
        """Whether torch's grouped bfloat16 matmul is one kernel, and no loop on the host."""
        return self.kind == "nvidia" and self.capability // 10 in (9, 10)


@functools.cache
def profile_of(device: torch.device) -> DeviceProfile:
    if device.type == "cpu":
        narrow = torch.backends.cpu.get_cpu_capability() != "AVX2"
        return DeviceProfile(device, "cpu", fast_16_bit_matmul=narrow)
    if device.type != "cuda":
        return DeviceProfile(device, "other")
    with selected(device):  # torch reports the current device's memory clock, whichever is asked
        properties = torch.cuda.get_device_properties(device)
        return gpu_profile(device, properties, bool(torch.version.hip))


def gpu_profile(device: torch.device, properties: Any, rocm: bool) -> DeviceProfile:
    """From what `torch.cuda.get_device_properties` returns."""
    if rocm:  # its properties lack some of the fields, and only safeq's own kernels need them
        return DeviceProfile(device, "rocm")
    # Data moves on both edges of the clock. Older versions of torch report neither figure.
    kilohertz, bits = (getattr(properties, f"memory_{f}", 0) for f in ("clock_rate", "bus_width"))
    bandwidth = 2 * 1000 * kilohertz * bits / 8
    return DeviceProfile(
        device,
        "nvidia",
        capability=10 * properties.major + properties.minor,
        sm_count=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
        l2_bytes=properties.L2_cache_size,
        memory_bytes_per_second=bandwidth,
    )


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`like.new_empty`, for a call that nothing traces. On a CPU it takes a fifth of the time."""
    if like.is_cpu:
        return empty_on_cpu(shape, _strides(shape), dtype)
    return like.new_empty(shape, dtype=dtype)


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(size or 1 for size in shape[i + 1 :]) for i in range(len(shape)))


def stream_of(device: torch.device) -> Callable[[], int]:
    """Gives the handle of the stream to launch on."""
    return private.stream_handle(device.index) if device.type == "cuda" else int


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Makes it the device that launches go to."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def needs_selecting(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.device_count() > 1


def capturing(device: torch.device) -> bool:
    """Whether the current stream is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def tracer(*tensors: Tensor | None) -> Literal["transform", "operators"] | None:
    """What must see a call on these tensors, so that no kernel may fill a result unseen.

    A "transform", which is `torch.func` or forward-mode AD, follows only plain torch. A compiler, a
    dispatch mode or a tensor subclass also follows custom "operators".
    """
    if torch.compiler.is_compiling():
        return "operators"
    if private.transforms_active() or private.forward_ad_level() >= 0:
        return "transform"
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS:
            return "operators"
    return "operators" if private.dispatch_modes() or private.jit_tracing() else None
