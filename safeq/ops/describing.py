"""Saying which plan serves a weight at which sizes, without launching anything."""

import itertools

import torch

from safeq.backends.dispatch import dispatcher
from safeq.backends.specs import Grouping, Math
from safeq.ops.planning import Product
from safeq.weights import QuantizedWeight

_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 8192)


def routes(
    weight: QuantizedWeight,
    compute_dtype: torch.dtype | None,
    experts: int = 0,
    in_int8: bool = False,
) -> str:
    """One line on which backend serves this weight, or this stack of experts, and why."""
    dtype, groups = compute_dtype or torch.bfloat16, Grouping(experts, True) if experts else None
    first = Product(
        weight.data.device,
        1,
        weight.format,
        Math.uniform(dtype),
        dtype,
        dtype,
        groups=groups,
        in_int8=in_int8,
    )

    def plan(rows: int) -> str:
        return first._replace(rows=rows * max(experts, 1)).build(dispatcher.preview).describe()

    *limited, (last, _) = ((name, [*rows][-1]) for name, rows in itertools.groupby(_ROWS, plan))
    each = " an expert" if experts else ""
    steps = [*(f"{name} up to {rows} rows{each}" for name, rows in limited), last]

    reasons: dict[str, list[str]] = {}
    for name, why in dispatcher.candidates(first.fused_spec()):
        if not isinstance(why, str):
            break
        reasons.setdefault(why, []).append(name)
    passed_over = "; ".join(f"{' and '.join(names)}: {why}" for why, names in reasons.items())
    return ", then ".join(steps) + (f" ({passed_over})" if passed_over else "")
