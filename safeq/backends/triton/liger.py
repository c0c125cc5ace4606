"""Liger Kernel's RMSNorm and gated activations. Liger is imported when the first is wanted.

Its results are views, which autograd would not let anyone edit in place, so they are detached.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from safeq.backends.specs import Launcher
from safeq.backends.specs.fusion import GateSpec, Norm, NormSpec

_IN_FLOAT32 = "gemma"  # Liger's name for rounding once, at the end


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


def gate(spec: GateSpec, variant: Any) -> Launcher:
    from liger_kernel.ops.geglu import geglu_forward
    from liger_kernel.ops.swiglu import swiglu_forward

    forward = swiglu_forward if spec.activation == "silu" else geglu_forward
    return lambda gate, up: forward(gate, up)[2].detach()


def gate_back(spec: GateSpec, variant: Any) -> Launcher:
    from liger_kernel.ops.geglu import geglu_backward
    from liger_kernel.ops.swiglu import swiglu_backward

    backward = swiglu_backward if spec.activation == "silu" else geglu_backward
    return lambda dy, gate, up: backward(gate.view(-1, spec.width), up.view(-1, spec.width), dy)


LAUNCHERS: dict[str, Callable[[Any, Any], Launcher]] = {
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "rms_norm_back": rms_norm_back,
    "gate": gate,
    "gate_back": gate_back,
}
