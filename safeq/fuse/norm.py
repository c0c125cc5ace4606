"""Modules that turn out to be an RMSNorm."""

import contextlib
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from safeq.backends.specs.fusion import Norm, normalized
from safeq.fuse import decode
from safeq.fuse.observe import Reads, agree, attempt, made_up
from safeq.nn.linear import parameter
from safeq.ops import fusion

Constants = tuple[float, float]  # eps, and the offset that is added to the weight


class FusedNorm:
    """In place of the `forward` of a module whose only tensor is a vector called `weight`."""

    def __init__(self, module: nn.Module, known: dict[Hashable, Constants | None]) -> None:
        """`known` holds the self-tests' results, which the norms of a model share."""
        self.module, self._known = module, known
        self._observe(math.prod(parameter(module, "weight").shape) or 64)  # ZeRO-3 empties it

    def _observe(self, width: int) -> None:
        reads, constants = Reads(self.module), None
        with attempt():
            weight = made_up(width, seed=1)
            forward = reads.pure_forward(weight=weight)
            forward(made_up(1, 1, width))  # which fills `reads`
            key = width, *(getattr(value, "__func__", value) for value in reads.values)
            if key not in self._known:
                self._known[key] = None
                self._known[key] = _constants(forward, weight, reads.values)
            constants = self._known[key]
        self._dtypes: dict[Hashable, torch.dtype | None] = {}
        self._reads, self._shape, self.constants = reads, (width,), constants

    def __call__(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor:
            return stock(*args, **kwargs)
        shape = (*x.shape,)
        if len(shape) < 2 or not fusion.has_kernels(x, len(shape) == 3 and shape[1] == 1):
            return stock(x)
        weight, row = parameter(self.module, "weight"), shape[-1:]
        if not (fusion.are_plain(x.device, x, weight) and weight.shape == row):
            return stock(x)
        if row != self._shape or not self._reads.hold():
            self._observe(shape[-1])
        if self.constants is None or not weight.is_contiguous():
            return stock(x)
        norm, dtype = Norm(weight, *self.constants), self._dtype(stock, x, weight)
        if dtype != x.dtype:
            if dtype != torch.float32:
                return stock(x)
            x = x.float()
        if x.is_contiguous():
            step = decode.current.get()
            return fusion.rms_norm(x, norm) if step is None else step.rms_norm(x, norm)
        # The result keeps the order of the input's axes in memory, as the module's own does.
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        if order[-1] != x.ndim - 1:
            return stock(*args)
        y = fusion.rms_norm(x.permute(order).contiguous(), norm)
        return y.permute([order.index(axis) for axis in range(x.ndim)])

    def _dtype(self, stock: Callable[..., Any], x: Tensor, weight: Tensor) -> torch.dtype | None:
        """That of the module's own result. An input without rows shows it, and launches nothing."""
        key = x.dtype, weight.dtype, torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
        if key not in self._dtypes:
            self._dtypes[key] = None
            with fusion.unobserved(), contextlib.suppress(RuntimeError):  # from a reshape
                self._dtypes[key] = stock(x.new_empty(0, *x.shape[1:])).dtype
        return self._dtypes[key]


def _constants(
    forward: Callable[[Tensor], Any], weight: Tensor, attributes: tuple[Any, ...]
) -> Constants | None:
    """Tiny rows show eps, and huge rows and one outlier would show a clamp."""
    x = made_up(2, 3, 2, len(weight))
    for rows, size in zip(x.view(6, -1), (1e-12, 1e-3, 1, 1, 30, 1e6), strict=True):
        rows *= size
    x[1, 0, 0, 0] = 1e4
    inputs = x, x.flatten(1, 2), x.flatten(0, 2)
    outputs = [forward(each.clone()) for each in inputs]
    for eps in (value for value in attributes if type(value) is float):
        for offset in 0.0, 1.0:
            exact = (normalized(each.double(), Norm(weight, eps, offset))[0] for each in inputs)
            if all(map(agree, outputs, exact)):
                return eps, offset
    return None
