"""What Triton's interpreter lacks, and safeq's, Liger Kernel's and TRL's kernels need."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _floats(handle: TensorHandle) -> TensorHandle:
    """The interpreter keeps bfloat16 as 16-bit integers."""
    if not handle.dtype.scalar.is_bf16():
        return handle
    values = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return TensorHandle(values, tl.float32)


def _bfloat16(values: Any) -> np.ndarray:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return rounded.view(torch.uint16).numpy()


@contextlib.contextmanager
def with_bfloat16() -> Iterator[None]:
    """Casts, matrix products and arithmetic."""
    binary = InterpreterBuilder.binary_op
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast_impl(self: InterpreterBuilder, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        source = _floats(source)
        if dtype.scalar.is_bf16():
            return TensorHandle(_bfloat16(source.data), dtype.scalar)
        return cast(self, source, dtype)

    def binary_op(
        self: InterpreterBuilder, lhs: TensorHandle, rhs: TensorHandle, op: Any
    ) -> TensorHandle:
        result = binary(self, _floats(lhs), _floats(rhs), op)
        is_rounded = lhs.dtype.scalar.is_bf16() and result.data.dtype != bool
        return TensorHandle(_bfloat16(result.data), tl.bfloat16) if is_rounded else result

    with mock.patch.multiple(
        InterpreterBuilder,
        create=True,
        cast_impl=cast_impl,
        binary_op=binary_op,
        create_dot=lambda self, a, b, *rest: dot(self, _floats(a), _floats(b), *rest),
        get_bf16=lambda self, value: TensorHandle(_bfloat16([value]), tl.bfloat16),
    ):
        yield


def complete() -> None:
    """Float arguments as tensors, and the part of libdevice that other libraries call."""
    convert_others = interpreter._implicit_cvt

    def convert(value: Any) -> Any:
        if type(value) is not float:
            return convert_others(value)
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = convert
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.expm1 = lambda x: (tl.exp(x.to(tl.float64)) - 1).to(x.dtype)
    libdevice.log1p = lambda x: tl.log(x.to(tl.float64) + 1).to(x.dtype)
    libdevice.tanh = lambda x: 1 - 2 / (tl.exp(2 * x) + 1)
