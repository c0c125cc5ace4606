"""The virtual device from inside a process: its entry points, its counters and its streams."""

import atexit
import ctypes
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from tests.virtual_gpu import MODE

runtime = ctypes.CDLL("libcuda.so.1")
operators = ctypes.PyDLL(os.environ["VIRTUAL_GPU_OPERATORS"])
operators.virtual_gpu_alias.restype = ctypes.py_object

OPAQUE, TRANSPARENT, ON_HOST = range(3)  # as `Kind` in operators.cpp
# Their host code reads what the operators within them compute, so those need values too.
READERS = {
    *("index", "_index_put_impl_", "masked_select", "repeat_interleave", "bincount"),
    *("histc", "multinomial", "_local_scalar_dense", "isin"),
    *("int8_vectorwise_quant", "int8_double_quant"),
}
# Their host code reads what their own kernels compute. One that is missing here reads garbage.
SELF_READERS = {"equal", "nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive"}
UNTOUCHED = {"resize_", "set_", "record_stream", "empty", "empty_strided", "view", "as_strided"}


class Counts(NamedTuple):
    launches: int  # kernels, cuBLAS products, copies and fills, outside graphs
    graphs: int
    waits: int  # of the host, for the device


def counts() -> Counts:
    return Counts(*(ctypes.c_uint64 * 3).in_dll(runtime, "virtual_gpu_counts"))


def compute_at_most(floats: int, integers: int) -> None:
    """Operators with larger results get no values."""
    for name, limit in dict(floats=floats, integers=integers).items():
        ctypes.c_int64.in_dll(operators, f"virtual_gpu_most_{name}").value = limit


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor at the same address. It does not own the memory, so it can outlive it."""
    return operators.virtual_gpu_alias(ctypes.c_void_p(tensor._cdata))


def launch(stream: int, kernel: Callable[[], object], addresses: Iterable[int]) -> None:
    device = torch.cuda.current_device()
    for address in filter(None, addresses):
        if runtime.virtual_gpu_device_of(ctypes.c_void_p(address)) != device:
            # Not an Exception, or safeq would take the next backend and the test would pass.
            raise SystemExit(f"virtual GPU: a kernel was given an address outside cuda:{device}")
    if error := operators.virtual_gpu_launch(ctypes.c_void_p(stream), ctypes.py_object(kernel)):
        raise RuntimeError(f"the launch failed with CUDA error {error}")


def _intercept(namespace: str, *more: str) -> None:
    from tests.virtual_gpu import varlen  # noqa: F401 (it adds substitutes)
    from tests.virtual_gpu.substitutes import SUBSTITUTED

    for full in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *more]:
        name, _, overload = full.partition(".")
        space, _, short = name.partition("::")
        if space == namespace and short not in UNTOUCHED:
            kind = ON_HOST if short in SELF_READERS else TRANSPARENT if short in READERS else OPAQUE
            on_cpu = f"virtual_gpu::{short}" if full in SUBSTITUTED else name
            operators.virtual_gpu_intercept(name.encode(), overload.encode(), on_cpu.encode(), kind)


def after_torch() -> None:
    from tests.virtual_gpu import kernels

    operators.virtual_gpu_start()
    if MODE == "counts":
        compute_at_most(floats=2**20, integers=2**20)
    _intercept("aten", "aten::copy_")  # it has no CUDA registration of its own
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN is not imitated
    torch.backends.cudnn.enabled = False
    kernels.install()
    atexit.register(runtime.cudaDeviceSynchronize)


def after_bitsandbytes() -> None:
    _intercept("bitsandbytes")
