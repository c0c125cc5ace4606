"""Functions that turn out to be RoPE.

A model's attention calls RoPE as a global function of its file. Other models share that file, so
the attention module gets a copy of its `forward` that finds a `FusedRope` under the same name.
"""

import inspect
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from safeq.backends.dispatch import dispatcher
from safeq.backends.launch import ready
from safeq.backends.specs.attention import RopeSpec, rotated
from safeq.fuse import decode
from safeq.fuse.observe import Reads, agree, attempt, global_names, made_up, with_globals
from safeq.nn.hooks import forward_replaced
from safeq.ops import fusion
from safeq.private.kernels import decorated


def with_fused_rope(module: nn.Module) -> Any:
    """That copy of the class's `forward`, or None if it calls no function that is RoPE."""
    with attempt():
        forward = type(module).forward
        inner = inspect.unwrap(forward)
        scope = inner.__globals__
        names = [name for name in global_names(inner.__code__) if _takes_four(scope.get(name))]
        own = {name: rope for name in names if (rope := FusedRope(module, scope, name)).is_rope()}
        if own:
            return with_globals(forward, own)
    return None


def _takes_four(function: Any) -> bool:
    if not inspect.isfunction(function := decorated(function)):
        return False
    most = function.__code__.co_argcount
    return most - len(function.__defaults__ or ()) <= 4 <= most


class FusedRope:
    """In place of a global function of (q, k, cos, sin)."""

    def __init__(self, module: nn.Module, scope: dict[str, Any], name: str) -> None:
        self._module, self._scope, self._name = module, scope, name
        self._observe()

    def _observe(self) -> None:
        self._function, self._reads = self._scope[self._name], Reads(self._module)
        self._specs: dict[Hashable, RopeSpec | None] = {}

    def is_rope(self) -> bool:
        """For some usual sizes. Each call's own sizes are tested before it is fused."""
        dtypes = torch.float32, torch.float32
        return any(self._test(torch.device("cpu"), 8, width, *dtypes) for width in (8, 4))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._scope[self._name]
        if kwargs or len(args) != 4 or not _are_operands(*args):
            return function(*args, **kwargs)
        q, k, cos, sin = args
        if function is not self._function or not self._reads.hold():
            self._observe()
        (_, length, width), is_contiguous = cos.shape, q.is_contiguous()
        key = q.device, q.shape[3], width, q.dtype, cos.dtype, length == 1, is_contiguous
        if key not in self._specs:
            self._specs[key] = self._test(*key)
        spec = self._specs[key]
        if spec is None or (isinstance(function, nn.Module) and forward_replaced(function)):
            return function(*args)
        step = decode.current.get()
        return (fusion.rope if step is None else step.rope)(spec, q, k, ready(cos), ready(sin))

    def _test(
        self, device: torch.device, channels: int, width: int, dtype: torch.dtype,
        table_dtype: torch.dtype, one_token: bool = False, is_contiguous: bool = False,
    ) -> RopeSpec | None:  # fmt: skip
        """On tables that are no cosines and sines, so that nothing is assumed about them."""
        with attempt():
            self._reads.require_pure(function := decorated(self._function))
            q, k = (made_up(2, 5, heads, channels, seed=heads).transpose(1, 2) for heads in (3, 2))
            q[0] *= 1e4
            k[1] *= 1e4
            cos, sin = made_up(2, 2, 5, width)
            found = function(q.clone(), k.clone(), cos, sin)
            sample = (t.to(dtype) for t in (q, k))
            first, second = function(*sample, cos.to(table_dtype), sin.to(table_dtype))
            if type(found) is not tuple or first.dtype != second.dtype:
                return None
            for turned in (n for n in (width, 2 * width) if n <= channels and n % 2 == 0):
                dtypes = dtype, table_dtype, first.dtype
                sizes = dispatcher.profile(device), channels, turned, width
                by_head = not one_token and (is_contiguous or first.is_contiguous())
                spec = RopeSpec("rope", *sizes, *dtypes, by_head, one_token)
                if all(map(agree, found, (rotated(spec, t.double(), cos, sin) for t in (q, k)))):
                    return spec
        return None


def _are_operands(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not (type(q) is Tensor and fusion.are_plain(q.device, q, k, cos, sin)):
        return False
    if (q.ndim, k.ndim, cos.ndim) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
        return False
    (batch, _, length, channels), other, table = q.shape, k.shape, cos.shape
    return (
        (other[0], other[2], other[3], k.dtype) == (batch, length, channels, q.dtype)
        and (sin.shape, sin.dtype, table[1]) == (table, cos.dtype, length)
        and table[0] in (1, batch)
        and fusion.has_kernels(q, length == 1)
    )
