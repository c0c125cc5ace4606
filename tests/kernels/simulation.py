"""A CPU that stands in for a card: its profile, the CUDA emulator and Triton's interpreter.

What torch and the interpreter lack on a CPU is supplied here, so that safeq needs no branch for it.
"""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from safeq.backends import cuda, dispatcher
from safeq.backends.dispatch import Dispatcher
from tests import emulator
from tests.kernels.cards import profile


def _floats(handle):
    """The interpreter keeps bfloat16 as 16-bit integers."""
    if not handle.dtype.scalar.is_bf16():
        return handle
    values = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return TensorHandle(values, tl.float32)


def _bfloat16(values):
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return rounded.view(torch.uint16).numpy()


@contextlib.contextmanager
def bfloat16_in_the_interpreter():
    """The kernels only cast bfloat16 and multiply matrices of it."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast_impl(self, source, dtype):
        source = _floats(source)
        if dtype.scalar.is_bf16():
            return TensorHandle(_bfloat16(source.data), dtype.scalar)
        return cast(self, source, dtype)

    with mock.patch.multiple(
        InterpreterBuilder,
        create=True,
        cast_impl=cast_impl,
        create_dot=lambda self, a, b, *rest: dot(self, _floats(a), _floats(b), *rest),
        get_bf16=lambda self, value: TensorHandle(_bfloat16([value]), tl.bfloat16),
    ):
        yield


@contextlib.contextmanager
def widening_products():
    """`out_dtype`, which torch's products have only on CUDA."""

    def mm(a, b, out_dtype, *, out):
        return torch.mm(a.to(out_dtype), b.to(out_dtype), out=out)

    def addmm(start, a, b, out_dtype, *, beta=1, alpha=1, out):
        return torch.addmm(start, a.to(out_dtype), b.to(out_dtype), beta=beta, alpha=alpha, out=out)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype_out", mm, "CPU")
        library.impl("addmm.dtype_out", addmm, "CPU")
        yield


@contextlib.contextmanager
def autocast(dtype):
    """The CPU's autocast, with CUDA's reported as on: peft's dtype rules ask for that."""
    torch.set_autocast_enabled("cuda", dtype is not None)
    try:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@contextlib.contextmanager
def simulated(card):
    """Tensors on the CPU take the dispatch that they would take on the card."""
    gpu = profile(card)
    with contextlib.ExitStack() as stack:
        state = vars(Dispatcher(lambda device: gpu))
        stack.enter_context(mock.patch.dict(vars(dispatcher), state))
        if gpu.unsupported_gpu is None:
            extension = emulator.extension(90 if gpu.capability == 90 else 80)
            stack.enter_context(mock.patch.object(cuda, "_extension", lambda: extension))
            stack.enter_context(bfloat16_in_the_interpreter())
            stack.enter_context(widening_products())
        yield gpu
