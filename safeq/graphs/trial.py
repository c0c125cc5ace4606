"""The conditions of a capture, and the check of a new graph against the eager call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from safeq.graphs import capture
from safeq.graphs.ledger import NotReplayable
from safeq.graphs.watch import Watch


class Restless(NotReplayable):
    """The module changes itself when it runs, so no state of it can be replayed."""

    def __init__(self) -> None:
        super().__init__("the forward pass changes the module's own attributes or buffers")


class HostAccessGuard(TorchDispatchMode):
    """Finds host access in an eager run, where it does no harm. In a capture it wrecks state."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._needs_host(func, args, kwargs):
            raise NotReplayable(
                f"the model passes tensor values through the host ({func}), as data-dependent "
                "routing, unpadding and dynamic RoPE do"
            )
        return func(*args, **kwargs)

    def _needs_host(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        aten = torch.ops.aten
        if func is aten._to_copy.default:
            return (kwargs.get("device") or args[0].device).type != args[0].device.type
        if func is aten.copy_.default:
            return isinstance(args[1], torch.Tensor) and args[0].device != args[1].device
        if func is aten.index.Tensor:
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        reads = torch.Tag.data_dependent_output in func.tags
        resizes = torch.Tag.dynamic_output_shape in func.tags and not kwargs.get("output_size")
        return (reads or resizes) and any(
            isinstance(leaf, torch.Tensor) and leaf.device == self.device
            for leaf in tree_leaves(args)
        )


@contextlib.contextmanager
def isolation(generator: torch.Generator) -> Iterator[None]:
    """Keep the caller's modes out of a graph, and the trial runs out of the caller's state."""
    random_state, caching = generator.get_state(), torch.is_autocast_cache_enabled()
    with (
        capture.LOCK,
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
    """Refuse a module that writes to its buffers: the trial runs would count as steps."""
    buffers = [buffer for buffer in module.buffers() if not buffer.is_inference()]
    versions = [buffer._version for buffer in buffers]
    yield
    if versions != [buffer._version for buffer in buffers]:
        raise Restless


@contextlib.contextmanager
def capture_of(watch: Watch) -> Iterator[None]:
    """Refuse a module whose Python has side effects, which a replay would skip."""
    before = watch.state()
    torch.clear_autocast_cache()  # the model may open an autocast region of its own
    try:
        yield
    finally:
        torch.clear_autocast_cache()
    if watch.state() != before:
        raise Restless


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
