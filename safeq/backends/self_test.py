"""Testing a kernel's variant against the oracle, on a small made-up input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safeq.backends import oracle
from safeq.backends.samples import Samples
from safeq.backends.specs import AdapterSpec, RowsSpec, Spec

_EXPERTS = 4
_FIRST_ROWS = 3  # kernels that choose by length themselves change course after a few rows


def _shorten(size: int, multiple: int = 0) -> int:
    """Keeps the remainders that kernels specialize on, so test and call share one binary."""
    return min(size, max(256, multiple) + size % 64)


def miniature(spec: Spec) -> Spec:
    """The same request at the self-test's size."""
    if isinstance(spec, RowsSpec):
        return spec._replace(rows=19, width=_shorten(spec.width))
    groups = spec.groups and spec.groups._replace(size=_EXPERTS)
    if isinstance(spec, AdapterSpec):
        return spec._replace(rows=19, width=_shorten(spec.width), groups=groups)
    form = spec.format
    whole_blocks = form.blocksize and form.in_features % form.blocksize == 0
    form = form._replace(
        out_features=_shorten(form.out_features),
        in_features=_shorten(form.in_features, form.blocksize if whole_blocks else 0),
        dtype=torch.float32,
    )
    # Launchers pick other instances of a kernel past 8 and 64 rows.
    rows = 8 if spec.rows <= 8 else 19 if spec.rows <= 64 else 67
    multiplies = spec.kernel in ("multiply", "multiply_int8")
    return spec._replace(format=form, rows=rows if multiplies else 0, groups=groups)


def _tensors(result: Any) -> list[Tensor]:
    return [t for t in (result if isinstance(result, tuple) else (result,)) if t is not None]


def _limit(spec: Spec, result: torch.dtype, library: bool) -> float:
    """A fault shows as a large error; rounding stays within a few units of the coarsest dtype."""
    if spec.kernel == "dequantize":
        return 0.0
    dtypes = [spec.dtype] if isinstance(spec, RowsSpec) else [*spec.math]
    dtypes += [result, torch.float16] if library else [result]  # users may allow TF32 there
    return max(4 * max(torch.finfo(dtype).eps for dtype in dtypes), 1e-5)


def disagreement(
    spec: Spec, launch: Callable[..., Any], lengths: Sequence[int] = (), library: bool = False
) -> str | None:
    """How the launcher, bound to the spec, differs from the oracle at these numbers of rows."""
    runs = []
    for rows in lengths or (spec.rows,):
        sized = spec._replace(rows=rows)
        operands = Samples(spec.profile.device).operands(sized)
        returned = launch(**operands)
        found = _tensors(operands["out"] if returned is None else returned)
        exact = oracle.KERNELS[spec.kernel](sized, **Samples(torch.device("cpu")).operands(sized))
        runs.append(list(zip(found, _tensors(exact), strict=True)))
    for results in zip(*runs, strict=True):
        got, want = (
            torch.cat([t.cpu().double().flatten() for t in side])
            for side in zip(*results, strict=True)
        )
        error = float((got - want).norm() / want.norm().clamp(min=1e-30))
        if not error <= _limit(spec, results[0][0].dtype, library):
            return f"its relative error against the oracle is {error:.1e}"
    return None


def run(small: Spec, launch: Callable[..., Any], library: bool) -> str | None:
    """Two launches, since a Triton kernel's first one takes another way than all later ones."""
    return disagreement(small, launch, (_FIRST_ROWS, small.rows), library)
