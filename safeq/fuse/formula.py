"""How a head's logits follow from its inputs, so that any of their rows can be computed later.

The operands are copies, or weights that are watched for edits. No module is called again, so a
dropout mask, a change of adapter and an optimizer's step make no difference.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from safeq.backends.device import CPU_CHUNK, profile_of

# Each is told what is about to take memory, and the numbers that this memory grows with.
observers: list[Callable[[str, tuple[int, ...]], None]] = []


def announce(what: str, *sizes: int) -> None:
    for observer in observers:
        observer(what, tuple(max(size, 1) for size in sizes))


class Product(NamedTuple):
    """A linear layer's operands. It computes in the dtype of `inputs`."""

    inputs: Tensor  # [rows, in]
    weight: Tensor
    bias: Tensor | None

    def cast(self) -> "Product":
        return self._replace(weight=self.weight.to(self.inputs.dtype))

    def select(self, rows: Tensor) -> "Product":
        return self._replace(inputs=self.inputs.index_select(0, rows.to(self.inputs.device)))


class Formula(NamedTuple):
    """An elementwise operator on formulas and numbers. Without one, the next product.

    It holds no tensor, so that an autograd node can keep it after its backward pass.
    """

    operator: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None

    def evaluate(self, products: Sequence[Product]) -> Tensor:
        with torch.autocast(products[0].inputs.device.type, enabled=False):
            return self.consume(iter(products))

    def consume(self, products: Iterator[Product]) -> Tensor:
        if self.operator is None:
            return linear(*next(products).cast())
        args = [arg.consume(products) if isinstance(arg, Formula) else arg for arg in self.args]
        return self.operator(*args, **self.kwargs or {})


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of matrices. With only AVX2, torch takes 5 to 30 times as long in 16 bits."""
    if x.itemsize > 2 or profile_of(x.device).fast_16_bit_matmul:
        return F.linear(x, weight, bias)
    return _InFloat32.apply(x, weight, bias)


class _InFloat32(torch.autograd.Function):
    """A slice of the vocabulary at a time, which is the longest side in a head's matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        (rows, inputs), outputs = x.shape, len(weight)
        _, middle, longest = sorted((rows, inputs, outputs))
        step, offset = max(CPU_CHUNK // middle, 256), None if bias is None else bias.float()
        if longest == inputs:
            pairs = zip(x.split(step, 1), weight.split(step, 1), strict=True)
            total: Any = sum(a.float() @ b.float().T for a, b in pairs)
            return (total if offset is None else total + offset).to(x.dtype)
        if longest == rows:
            wide = weight.float()
            return torch.cat([F.linear(a.float(), wide, offset).to(x.dtype) for a in x.split(step)])
        wide, parts = x.float(), weight.split(step)
        offsets = [None] * len(parts) if offset is None else offset.split(step)
        terms = zip(parts, offsets, strict=True)
        return torch.cat([F.linear(wide, w.float(), b).to(x.dtype) for w, b in terms], 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        return linear_gradients(dy, x, weight, ctx.needs_input_grad)


def linear_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Of the input, the weight and the bias."""
    return (
        linear(dy, weight.to(dy.dtype).T) if wanted[0] else None,
        linear(dy.T, x.T) if wanted[1] else None,
        dy.sum(0) if wanted[2] else None,
    )


def flatten(products: Sequence[Product]) -> list[Any]:
    return [tensor for product in products for tensor in product]


def unflatten(tensors: Sequence[Any]) -> list[Product]:
    size = len(Product._fields)
    return [Product(*tensors[start : start + size]) for start in range(0, len(tensors), size)]
