"""RMSNorm's backward pass. Its tile was not measured on a GPU.

Liger's kernel also sums the weight's gradient, so each SM has one program, which takes its rows in
turn. That leaves the device idle on the short rows of a norm over heads, and Triton compiles it
again for several kinds of row count. A frozen weight needs neither.
"""

from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from safeq.backends.launch import ready
from safeq.backends.specs import Launcher, ceil_div
from safeq.backends.specs.fusion import Norm, NormSpec
from safeq.backends.triton import liger
from safeq.backends.triton.compiled import Compiled
from safeq.triton_kernels.norm import norm_back_kernel

_LEAST_VALUES, _VALUES_A_WARP = 2048, 512  # of a program


def rms_norm_back(spec: NormSpec, variant: Any) -> Launcher:
    if spec.trained:
        return liger.rms_norm_back(spec, variant)
    width, features = spec.width, next_power_of_2(spec.width)
    tile = max(_LEAST_VALUES // features, 1)
    warps = min(tile * features // _VALUES_A_WARP, 16)
    kernel = Compiled(norm_back_kernel, spec.profile.device, width, tile, features, warps=warps)

    def launch(dy: Tensor, x: Tensor, factors: Tensor, norm: Norm) -> tuple[Tensor, None]:
        dx, rows = torch.empty_like(dy), len(factors)
        kernel(
            (ceil_div(rows, tile), 1, 1),
            dx, ready(dy), ready(x), factors, ready(norm.weight), float(norm.offset), rows,
        )  # fmt: skip
        return dx, None

    return launch
