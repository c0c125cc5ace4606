"""The check that comes before every timing: a contender's results against plain float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from benchmarks import contenders
from benchmarks.layers.cases import Case
from benchmarks.layers.stacks import SCALING, Parameters


class WrongResult(Exception):
    pass


class Expected(NamedTuple):
    name: str
    value: torch.Tensor
    adapter_norm: float = 0.0  # of the part of `value` that passes through dropout


def expect(exact: Parameters, x: torch.Tensor, dy: torch.Tensor | None) -> list[Expected]:
    """The output and, given its gradient `dy`, those of x, A and B. All without dropout."""
    W, bias, A, B = exact
    x = x.detach().flatten(0, -2).float()
    dy = None if dy is None else dy.flatten(0, -2).float()
    base = {"output": torch.nn.functional.linear(x, W, bias)}
    if dy is not None:
        base["dX"] = dy @ W
    if A is None or B is None:
        return [Expected(name, value) for name, value in base.items()]
    low = SCALING * x @ A.T
    terms = {"output": low @ B.T}
    if dy is not None:
        back = SCALING * dy @ B
        terms |= {"dX": back @ A, "dA": back.T @ x, "dB": dy.T @ low}
    return [
        Expected(name, term + base.get(name, 0), term.norm().item()) for name, term in terms.items()
    ]


def tolerance(contender: str, case: Case) -> float:
    if not contenders.is_ours(contender):
        # peft's merge rounds to 4 bits again; LLM.int8 rounds the activations to 8.
        return 0.15 if case.group == "merge" else 0.03
    return 1e-4 if case.dtypes.compute == torch.float32 else 0.01


def verify(
    results: Sequence[torch.Tensor], expected: Sequence[Expected], limit: float, dropout: float
) -> float:
    """The largest relative L2 error, or `WrongResult`.

    Each contender draws its own dropout mask, so under dropout the distance from the expected
    value must instead have the size that any mask gives it.
    """
    errors = []
    for result, (name, value, adapter_norm) in zip(results, expected, strict=True):
        norm = value.norm().item()
        error = (result.reshape(value.shape) - value).norm().item() / norm
        noise = (dropout / (1 - dropout)) ** 0.5 * adapter_norm / norm
        if not 0.85 * noise <= error <= 1.15 * noise + limit:
            raise WrongResult(f"{name} is off by {error:.2g}, expected {noise or limit:.2g}")
        errors.append(error)
    return max(errors)
