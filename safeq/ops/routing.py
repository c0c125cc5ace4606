"""Saying which backend serves a weight at which sizes, without launching anything."""

import itertools

import torch

from safeq.backends.ladder import candidates
from safeq.backends.specs import Math, WeightSpec
from safeq.weights import QuantizedWeight

_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024)


def _first_taker(spec: WeightSpec) -> str | None:
    return next((name for name, variant in candidates(spec) if not isinstance(variant, str)), None)


def routes(weight: QuantizedWeight, compute_dtype: torch.dtype | None) -> str:
    """One line on which backend serves this weight at which sizes, and why."""
    device, dtype = weight.data.device, compute_dtype or torch.bfloat16
    dense = WeightSpec("dequantize", device, weight.format, Math(dtype, dtype))
    fused = [dense._replace(kernel="multiply", rows=rows, out_dtype=dtype) for rows in _ROWS]
    steps = [
        f"{name} fused up to {list(specs)[-1].rows} rows"
        for name, specs in itertools.groupby(fused, _first_taker)
        if name
    ]
    library = "cuBLAS" if device.type == "cuda" else "torch"
    steps.append(f"{name} dequantize + {library}" if (name := _first_taker(dense)) else "torch")

    reasons: dict[str, list[str]] = {}
    for name, why in candidates(fused[0]):
        if not isinstance(why, str):
            break
        reasons.setdefault(why, []).append(name)
    passed_over = "; ".join(f"{' and '.join(names)}: {why}" for why, names in reasons.items())
    return ", then ".join(steps) + (f" ({passed_over})" if passed_over else "")
