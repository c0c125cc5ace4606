"""CUDA and Triton kernels as launches on the virtual streams: the emulator and the interpreter."""

import functools
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.virtual_gpu import MODE, device


def _emulated() -> ModuleType:
    """The emulator's `safeq._C` for the current device."""
    from tests import emulator

    return emulator.extension(90 if torch.cuda.get_device_capability() == (9, 0) else 80)


class Deferred:
    """An emulated `Format`, `Matmul` or `Launch`, made for the card on which it is launched."""

    def __init__(self, make: Callable[[ModuleType], Any]) -> None:
        self.made_by = functools.cache(make)

    def grouped(self, *arguments: int) -> "Deferred":
        return Deferred(lambda module: self.made_by(module).grouped(*arguments))

    def __getattr__(self, name: str) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            *operands, stream = arguments
            addresses = [a for a in tree_leaves(operands) if type(a) is int and a >> 40]
            kernel = functools.partial(getattr(self.made_by(_emulated()), name), *arguments)
            device.launch(stream, kernel, addresses)

        return launch


class Extension(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """`safeq._C` is the emulator's, or for counting the real one on the virtual runtime."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "safeq._C":
            return None
        if MODE == "counts":
            return importlib.util.spec_from_file_location(name, os.environ["VIRTUAL_GPU_LAUNCHERS"])
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            __getattr__=lambda name: getattr(_emulated(), name),
            Format=lambda *sizes: Deferred(lambda real: real.Format(*sizes)),
            Matmul=lambda form, *rest: Deferred(
                lambda real: real.Matmul(form.made_by(real), *rest)
            ),
            Launch=lambda segments, *rest: Deferred(
                lambda real: real.Launch([segment.made_by(real) for segment in segments], *rest)
            ),
            __file__=None,  # or a search of all modules' files would build the emulator
        )


@functools.cache
def _binder(kernel: Any) -> Callable[..., Any]:
    """Triton's own account of what a binary is specialized on."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime import jit

    function = jit.JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return jit.create_function_from_signature(function.signature, function.params, backend)


def _on_streams(interpret: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter's `run`, returning a binary that refuses arguments it was not made for."""
    from tests.virtual_gpu.interpreter import with_bfloat16

    def launch(kernel: Any, grid: Any, stream: int, *arguments: Any, **options: Any) -> None:
        tensors = [a for a in tree_leaves((arguments, options)) if isinstance(a, torch.Tensor)]
        if not all(tensor.is_cuda for tensor in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        arguments, options = tree_map_only(torch.Tensor, device.alias, (arguments, options))

        def work() -> None:
            with with_bfloat16():
                interpret(kernel, *arguments, grid=grid, warmup=False, **options)

        device.launch(stream, work, [tensor.data_ptr() for tensor in tensors])

    def run(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        if warmup:
            return None
        made_for = _binder(kernel)(*arguments, **options)[1]

        def again(x: int, y: int, z: int, stream: int, *rest: Any) -> None:
            arguments = rest[5:]  # after the function, its metadata and two hooks
            given = _binder(kernel)(*arguments, **options)[1]
            for name, old, new in zip(kernel.arg_names, made_for, given, strict=True):
                if old != new and (old[0] != new[0] or old[0] == "constexpr" or old[1]):
                    raise SystemExit(f"virtual GPU: {kernel.__name__}'s {name} is {new}, not {old}")
            launch(kernel, (x, y, z), stream, *arguments, **options)

        launch(kernel, grid, torch.cuda.current_stream().cuda_stream, *arguments, **options)
        return SimpleNamespace(run=again, function=None, packed_metadata=None)

    return run


def install() -> None:
    sys.meta_path.insert(0, Extension())
    if MODE == "values":
        from triton.runtime.interpreter import InterpretedFunction

        from tests.virtual_gpu import interpreter

        interpreter.complete()
        InterpretedFunction.run = _on_streams(InterpretedFunction.run)
