"""Fewer launches for a decode step that is captured in a graph, where host time does not count.

The model's own code adds the residual before it calls the norm, and rotates the key before it
updates the cache. So the step holds such an operation back, and hands out a result that is not
filled yet. If the norm or the cache's write comes next, one kernel does both. Any other use of any
tensor first runs what is held.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safeq.backends.dispatch import dispatcher
from safeq.backends.specs.attention import AttendSpec, RopeSpec
from safeq.backends.specs.fusion import Norm, NormSpec
from safeq.ops import fusion

_SUMS = Tensor.add, Tensor.__add__, torch.add
_PROPERTIES = "shape", "dtype", "device", "ndim", "is_cuda", "is_cpu", "requires_grad"
_READ_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.dim, Tensor.is_contiguous, Tensor.numel, Tensor.size, Tensor.stride),
}
_MOST_CHANNELS, _LARGEST_GROUP = 256, 16  # whose sums fit in a program's registers


class _Sum(NamedTuple):
    out: Tensor
    first: Tensor
    second: Tensor

    def run(self) -> None:
        torch.add(self.first, self.second, out=self.out)


class _Rotation(NamedTuple):
    spec: RopeSpec
    operands: tuple[Tensor, ...]  # the two results come first

    def run(self) -> None:
        fusion.kernel(self.spec)(*self.operands)


class Step(TorchFunctionMode):
    """It holds at most one operation."""

    held: _Sum | _Rotation | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _READ_NO_VALUES:
            self.flush()
            if func in _SUMS and not kwargs and len(args) == 2 and _may_be_residual(*args):
                self.held = _Sum(torch.empty_like(args[0]), *args)
                return self.held.out
        return func(*args, **kwargs or {})

    def flush(self) -> None:
        held, self.held = self.held, None
        if held is not None:
            held.run()

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        held = self.held
        if not isinstance(held, _Sum) or held.out is not x or torch.is_grad_enabled():
            return fusion.rms_norm(x, norm)
        self.held, profile = None, dispatcher.profile(x.device)
        spec = NormSpec("add_rms_norm", profile, x.shape[-1], x.dtype, norm.weight.dtype)
        y, x.data = fusion.kernel(spec)(held.first, held.second, norm)
        return y

    def rope(
        self, spec: RopeSpec, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not spec.one_token or torch.is_grad_enabled():
            return fusion.rope(spec, q, k, cos, sin)
        results = spec.allocate(q), spec.allocate(k)
        self.held = _Rotation(spec, (*results, fusion.aligned(q), fusion.aligned(k), cos, sin))
        return results


def _may_be_residual(first: Any, second: Any) -> bool:
    return (
        type(first) is Tensor
        and first.ndim == 3
        and not torch.is_grad_enabled()
        and fusion.are_plain(first.device, first, second)
        and (first.shape, first.dtype) == (second.shape, second.dtype)
        and first.is_contiguous()
        and second.is_contiguous()
        and fusion.has_kernels(first, False)
    )


current: ContextVar[Step | None] = ContextVar("step", default=None)


@contextlib.contextmanager
def lean_step() -> Iterator[None]:
    """Run one decode step in it, once before the capture and once in it."""
    step = Step()
    token = current.set(step)
    try:
        with step:
            yield
        step.flush()
    finally:
        current.reset(token)


def write_cache(keys: Tensor, values: Tensor, position: Tensor, key: Tensor, value: Tensor) -> None:
    """Write one token's key and value at `position`, which is a number on the device."""
    step = current.get()
    if step is not None and isinstance(held := step.held, _Rotation) and held.operands[1] is key:
        step.held, spec = None, held.spec
        if (
            fusion.are_plain(key.device, keys, values, value)
            and (value.shape, value.dtype) == (key.shape, spec.dtype)
            and (*keys.shape[:2], 1, keys.shape[3], keys.dtype) == (*key.shape, key.dtype)
            and _are_alike(keys, values)
            and position.dtype == torch.int64
        ):
            run = fusion.kernel(spec._replace(kernel="rope_write"))
            run(*held.operands, fusion.aligned(value), keys, values, position)
            return
        held.run()
    keys.index_copy_(2, position.view(1), key.to(keys.dtype))
    values.index_copy_(2, position.view(1), value.to(values.dtype))


def attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None
) -> Tensor | None:
    """One token's attention, as [batch, 1, heads, channels], or None if no kernel takes the call.

    `mask` is [batch or 1, 1, 1, positions]. The positions that it hides are not read.
    """
    (batch, heads, length, channels), device = query.shape, query.device
    group, dtype = heads // keys.shape[1], query.dtype
    if not (
        fusion.has_kernels(query, False)
        and fusion.are_plain(device, query, keys, values)
        and not torch.is_grad_enabled()
        and not (torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != dtype)
        and (length, dtype.itemsize, keys.dtype, mask.dtype) == (1, 2, dtype, torch.bool)
        and (len(keys), keys.shape[1] * group, keys.shape[3]) == (batch, heads, channels)
        and mask.shape in ((batch, 1, 1, keys.shape[2]), (1, 1, 1, keys.shape[2]))
        and (mask.stride(3), mask.device) == (1, device)
        and channels <= _MOST_CHANNELS
        and group <= _LARGEST_GROUP
        and _are_alike(keys, values)
    ):
        return None
    run = fusion.kernel(AttendSpec("attend", dispatcher.profile(device), channels, group, dtype))
    scale = channels**-0.5 if scale is None else float(scale)
    return run(fusion.aligned(query), keys, values, mask, scale)


def _are_alike(keys: Tensor, values: Tensor) -> bool:
    same = (keys.shape, keys.stride(), keys.dtype) == (values.shape, values.stride(), values.dtype)
    return same and fusion.is_aligned(keys) and fusion.is_aligned(values)
