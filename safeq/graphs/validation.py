"""The conditions of a capture, and the check of a new graph against the eager call."""

import contextlib
from collections.abc import Iterator

import torch

from safeq.graphs import capture
from safeq.graphs.ledger import NotReplayable
from safeq.graphs.state import StateReader
from safeq.private.torch import edit_count


class SelfModifying(NotReplayable):
    """The module changes itself when it runs, so no state of it can be replayed."""

    def __init__(self) -> None:
        super().__init__("the forward pass changes the module's own attributes or buffers")


@contextlib.contextmanager
def isolation(generator: torch.Generator) -> Iterator[None]:
    """Keep the caller's modes out of a graph, and the extra runs out of the caller's state."""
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
