"""How a head's logits follow from its inputs, so that any of their rows can be computed later.

The operands are copies, or weights that are watched for edits. No module is called again, so a
dropout mask, a change of adapter and an optimizer's step make no difference.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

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
            return F.linear(*next(products).cast())
        args = [arg.consume(products) if isinstance(arg, Formula) else arg for arg in self.args]
        return self.operator(*args, **self.kwargs or {})


def flatten(products: Sequence[Product]) -> list[Any]:
    return [tensor for product in products for tensor in product]


def unflatten(tensors: Sequence[Any]) -> list[Product]:
    size = len(Product._fields)
    return [Product(*tensors[start : start + size]) for start in range(0, len(tensors), size)]
