"""The conditions of a capture, and the check of a new graph against the eager call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from safeq.graphs.capture import LOCK, NotReplayable
from safeq.graphs.key import StateReader
from safeq.private.torch import (
    TorchDispatchMode,
    copy_operator,
    edit_count,
    linalg_check_operator,
    tree_flatten,
)

aten = torch.ops.aten
_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_UPLOADS = (torch.tensor, torch.as_tensor, torch.asarray)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class SelfModifying(NotReplayable):
    """The module changes itself when it runs, so no state of it can be replayed."""

    def __init__(self) -> None:
        super().__init__("the forward pass changes the module's own attributes or buffers")


@contextlib.contextmanager
def isolation(generator: torch.Generator) -> Iterator[None]:
    """Keep the caller's modes out of a graph, and the extra runs out of the caller's state."""
    random_state, caching = generator.get_state(), torch.is_autocast_cache_enabled()
    with (
        LOCK,
        torch.inference_mode(False),  # static buffers must stay writable in every mode
        torch.no_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
        torch.autograd.set_multithreading_enabled(False),  # this thread's cuBLAS and cuDNN are warm
    ):
        # A cached cast would be baked in as a constant, and miss every optimizer step.
        torch.set_autocast_cache_enabled(False)
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(caching)
            generator.set_state(random_state)


@contextlib.contextmanager
def steady_buffers(module: torch.nn.Module) -> Iterator[None]:
    """Refuse a module that writes to its buffers, and undo it: an extra run is not a step."""
    buffers = [buffer for buffer in module.buffers() if not buffer.is_inference()]
    versions, values = [edit_count(b) for b in buffers], [b.clone() for b in buffers]
    yield
    if versions != [edit_count(buffer) for buffer in buffers]:
        for buffer, before in zip(buffers, values, strict=True):
            buffer.copy_(before)
        raise SelfModifying


@contextlib.contextmanager
def capture_of(reader: StateReader) -> Iterator[None]:
    """Refuse a module whose Python has side effects, which a replay would skip."""
    before = reader.state()
    torch.clear_autocast_cache()  # the model may open an autocast region of its own
    try:
        yield
    finally:
        torch.clear_autocast_cache()
    if reader.state() != before:
        raise SelfModifying


def noise(like: torch.Tensor) -> torch.Tensor:
    """The same values every time, small enough for float16, from a generator of its own."""
    generator = torch.Generator(like.device).manual_seed(0)
    return torch.empty_like(like).normal_(std=2**-6, generator=generator)


def distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Relative L2. A value that overflowed must do so in both."""
    ours, theirs = (t.float().nan_to_num(1e9, 1e9, -1e9) for t in (actual, expected))
    return (ours - theirs).norm() / theirs.norm().clamp_min(1e-30)


def require_agreement(
    actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], tolerance: float
) -> None:
    distances = torch.stack([distance(actual[name], expected[name]) for name in expected])
    for name, found in zip(expected, distances.tolist(), strict=True):
        if not found <= tolerance:
            raise NotReplayable(
                f"a new graph disagreed with the eager call ({name}), by about {found:.1g}"
            )


@contextlib.contextmanager
def refusing_host_access(device: torch.device) -> Iterator[None]:
    """Find, in an eager run, what a capture would refuse or would freeze at one value.

    There it does no harm. A capture that CUDA refuses leaves wreckage.
    """
    reasons: list[str] = []  # raised at the end, so that no `except` on the way can swallow them
    with _Functions(device, reasons), _Operators(device, reasons):
        yield
    if reasons:
        raise NotReplayable(reasons[0])


def require_no_host_access(device: torch.device, run: Callable[[], object]) -> None:
    """Under a dispatch mode safeq takes other kernels, whose first call reads their self-test."""
    try:
        with refusing_host_access(device):
            run()
    except NotReplayable:
        with refusing_host_access(device):
            run()


def _reason(operation: Any) -> str:
    return (
        f"the model passes tensor values through the host ({operation}), as data-dependent "
        "routing, unpadding and dynamic RoPE do"
    )


class _Functions(TorchFunctionMode):
    """For the copies between Python and a tensor, which torch hides from dispatch modes."""

    def __init__(self, device: torch.device, reasons: list[str]) -> None:
        self.device, self.reasons = device, reasons

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._needs_host(func, args, kwargs):
            self.reasons.append(_reason(func.__name__))
        return func(*args, **kwargs)

    def _needs_host(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if func in _UPLOADS and args and not isinstance(args[0], torch.Tensor):
            return torch.device(kwargs.get("device") or "meta").type == self.device.type
        if func in _INDEXING:
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            return args[0].device == self.device and any(type(i) is list for i in indices)
        return (func in _READS or func is torch.Tensor.new_tensor) and args[0].device == self.device


class _Operators(TorchDispatchMode):
    def __init__(self, device: torch.device, reasons: list[str]) -> None:
        super().__init__()
        self.device, self.reasons = device, reasons

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "safeq":  # look inside: some backends route experts on the host
            backend = getattr(torch.DispatchKey, self.device.type.upper())
            with _Functions(self.device, self.reasons), self:
                return func.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)
        if self._needs_host(func, args, kwargs):
            self.reasons.append(_reason(func))
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and not self._is_on_device(result):
            self.reasons.append(f"the model draws random numbers on the host ({func})")
        return result

    def _needs_host(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if func is copy_operator:
            return (kwargs.get("device") or args[0].device).type != args[0].device.type
        if func is aten.copy_.default:
            return isinstance(args[1], torch.Tensor) and args[0].device != args[1].device
        if func is aten.index.Tensor or func in (aten.index_put.default, aten.index_put_.default):
            indices = [index for index in args[1] if index is not None]
            if len(args) > 2 and len(indices) == 1 and args[2].is_cpu and args[2].numel() == 1:
                return indices[0].device != args[0].device  # x[mask] = 0 is a masked fill
            return any(i.dtype == torch.bool or i.device != args[0].device for i in indices)
        reads = torch.Tag.data_dependent_output in func.tags
        reads |= func in (linalg_check_operator, aten.is_nonzero.default)
        resizes = torch.Tag.dynamic_output_shape in func.tags and not kwargs.get("output_size")
        return (reads or resizes) and self._is_on_device(args)

    def _is_on_device(self, tree: Any) -> bool:
        tensors = (leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor))
        return any(tensor.device == self.device for tensor in tensors)
