"""Testing a kernel's variant against the oracle, on a small made-up input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeq.backends import oracle
from safeq.backends.launch import Launch
from safeq.backends.oracle import Samples
from safeq.backends.specs import Launcher, Spec

_FIRST_ROWS = 3  # kernels that choose by length themselves change course after a few rows


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, tuple):
        return [t for part in result for t in _tensors(part)]
    return [] if result is None else [result]


def results(launcher: Launcher, operands: tuple[Any, ...]) -> list[Tensor]:
    """Runs a kernel, and gives what it returned or wrote."""
    returned, first = launcher(*operands), operands[0]
    if returned is not None:
        return _tensors(returned)
    if not isinstance(first, Launch):
        return [first]
    return list({id(segment.out): segment.out for segment in first.segments}.values())


def _limit(spec: Spec, result: torch.dtype, library: bool) -> float:
    """A fault shows as a large error; rounding stays within a few units of the coarsest dtype."""
    if spec.kernel == "dequantize":
        return 0.0
    dtypes = [*spec.dtypes, result]
    if library:  # users may allow TF32 there
        dtypes.append(torch.float16)
    return max(4 * max(torch.finfo(dtype).eps for dtype in dtypes), 1e-5)


def disagreement(
    spec: Spec, launcher: Launcher, lengths: Sequence[int] = (), library: bool = False
) -> str | None:
    """How the launcher, bound to the spec, differs from the oracle at these numbers of rows."""
    runs = []
    for rows in lengths or (spec.rows,):
        sized = spec._replace(rows=rows)
        found = results(launcher, Samples(spec.profile.device).operands(sized))
        exact = oracle.reference(sized, *Samples(torch.device("cpu")).operands(sized))
        runs.append(list(zip(found, _tensors(exact), strict=True)))
    for pairs in zip(*runs, strict=True):
        got, want = (
            torch.cat([t.cpu().double().flatten() for t in side])
            for side in zip(*pairs, strict=True)
        )
        error = float((got - want).norm() / want.norm().clamp(min=1e-30))
        if not error <= _limit(spec, pairs[0][0].dtype, library):
            return f"its relative error against the oracle is {error:.1e}"
    return None


def run(small: Spec, launcher: Launcher, library: bool) -> str | None:
    """Two launches, since a Triton kernel's first one takes another way than all later ones."""
    return disagreement(small, launcher, (_FIRST_ROWS, small.rows), library)
