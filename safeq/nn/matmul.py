"""`patch`'s `matmul` option: which layers have it, and what became of it."""

from typing import get_args

from torch import nn

from safeq import ops
from safeq.nn.base import QuantizedLinear
from safeq.weights import last_weight

_PRODUCTS = {"int8-backward": "backward product", "int8": "forward and backward products"}


def check_matmul(matmul: object) -> None:
    if matmul is not None and matmul not in get_args(ops.Matmul):
        raise ValueError(f'matmul must be None, "int8-backward" or "int8", not {matmul!r}.')


def set_matmul(model: nn.Module, matmul: ops.Matmul | None) -> None:
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            vars(module).pop("matmul", None)
            if matmul is not None:
                module.matmul = matmul


def describe_matmul(model: nn.Module) -> list[str]:
    """Lines for the report; none if no layer has the option."""
    layers = [m for m in model.modules() if isinstance(m, QuantizedLinear) and m.matmul]
    lines = []
    for matmul, products in _PRODUCTS.items():
        if count := sum(layer.matmul == matmul for layer in layers):
            lines.append(
                f"matmul={matmul!r}: the {products} of {count} linear layers, in rotated int8. "
                "On a GPU, only for long inputs, and where the first call finds that faster."
            )
    weights = filter(None, map(last_weight, layers))
    return [*lines, *(f"  {line}" for line in ops.verdicts({weight.format for weight in weights}))]
