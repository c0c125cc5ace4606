"""Liger Kernel's RMSNorm and gated activations. Liger is imported when the first is wanted.

Its results are views, which autograd would not let anyone edit in place, so they are detached.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from safeq.backends.specs import Launcher, ceil_div
from safeq.backends.specs.fusion import GateSpec, Norm, NormSpec

_IN_FLOAT32 = "gemma"  # Liger's name for rounding once, at the end
_LONGEST_ROW = 2**14  # beyond it, the gated kernels spill registers


def rms_norm(spec: NormSpec, variant: Any) -> Launcher:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    def launch(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        y, _, factors, *_ = rms_norm_forward(x, *norm, _IN_FLOAT32, None)
        return y.detach(), factors

    return launch


def add_rms_norm(spec: NormSpec, variant: Any) -> Launcher:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    def launch(x: Tensor, other: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        y, total, *_ = fused_add_rms_norm_forward(x, other, *norm, _IN_FLOAT32)
        return y.detach(), total.detach()

    return launch


def rms_norm_back(spec: NormSpec, variant: Any) -> Launcher:
    from liger_kernel.ops.rms_norm import rms_norm_backward
    from liger_kernel.ops.utils import calculate_settings

    settings = 1, *calculate_settings(spec.width)  # the first is the number of `_IN_FLOAT32`

    def launch(dy: Tensor, x: Tensor, factors: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None]:
        return rms_norm_backward(
            dy, x.view(-1, spec.width), norm.weight, factors, norm.offset, *settings,
            in_place=False, row_mode=None, needs_dw=spec.trained,
        )  # fmt: skip

    return launch


def row_length(width: int) -> int:
    """A program takes a whole row. An activation acts on each value, so wide rows can be cut."""
    fewest = ceil_div(width, _LONGEST_ROW)
    aligned = (parts for parts in range(fewest, 4 * fewest) if width % (16 * parts) == 0)
    return width // next(aligned, 1)


def gate(spec: GateSpec, variant: Any) -> Launcher:
    from liger_kernel.ops.geglu import geglu_forward
    from liger_kernel.ops.swiglu import swiglu_forward

    forward = swiglu_forward if spec.activation == "silu" else geglu_forward
    length = row_length(spec.width)

    def launch(gate: Tensor, up: Tensor) -> Tensor:
        if length == spec.width:
            return forward(gate, up)[2].detach()
        return forward(gate.view(-1, length), up.view(-1, length))[2].view_as(gate).detach()

    return launch


def gate_back(spec: GateSpec, variant: Any) -> Launcher:
    from liger_kernel.ops.geglu import geglu_backward
    from liger_kernel.ops.swiglu import swiglu_backward

    backward = swiglu_backward if spec.activation == "silu" else geglu_backward
    length = row_length(spec.width)

    def launch(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        dgate, dup = backward(gate.view(-1, length), up.view(-1, length), dy.view(-1, length))
        return dgate.view_as(dy), dup.view_as(dy)

    return launch


LAUNCHERS: dict[str, Callable[[Any, Any], Launcher]] = {
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "gate": gate,
    "gate_back": gate_back,
}
