"""The kernels between a block's matmuls: RMSNorm and the gated activation."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from safeq.backends.device import DeviceProfile
from safeq.backends.launch import Activation
from safeq.backends.oracle import Samples
from safeq.backends.specs import DEFINITIONS, Definition
from safeq.backends.specs.weight import ACTIVATIONS

_DERIVATIVES: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": lambda dy, x: dy * (s := x.sigmoid()) * (1 + x * (1 - s)),
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


class Norm(NamedTuple):
    """x / sqrt(mean(x²) + eps) * (offset + weight), over the last axis."""

    weight: Tensor
    eps: float
    offset: float


class NormSpec(NamedTuple):
    kernel: Literal["rms_norm", "rms_norm_back", "add_rms_norm"]
    profile: DeviceProfile
    width: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    trained: bool = False  # whether the weight gets a gradient
    rows: int = 0

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.dtype,)

    def miniature(self) -> "NormSpec":
        """A kernel is compiled for its width. For a frozen weight, a program takes many rows."""
        is_tiled = self.kernel == "rms_norm_back" and not self.trained
        return self._replace(rows=2 + is_tiled * 2048 // self.width)


class GateSpec(NamedTuple):
    kernel: Literal["gate", "gate_back"]
    profile: DeviceProfile
    width: int
    dtype: torch.dtype
    activation: Activation
    rows: int = 0

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.dtype,)

    def miniature(self) -> "GateSpec":
        return self._replace(rows=2)


# The formulas, in their operands' dtype. They are differentiable.


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def normalized(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The result, and each row's inverse RMS."""
    factors = inverse_rms(x, norm.eps)
    return x * factors * (norm.offset + norm.weight.to(x.dtype)), factors.flatten()


def norm_gradients(
    dy: Tensor, x: Tensor, factors: Tensor, norm: Norm, trained: bool
) -> tuple[Tensor, Tensor | None]:
    factors = factors.view(*x.shape[:-1], 1)
    unit, scaled = x * factors, dy * (norm.offset + norm.weight.to(x.dtype))
    dx = factors * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return dx, (dy * unit).sum_to_size(x.shape[-1]) if trained else None


def gate_gradients(
    dy: Tensor, gate: Tensor, up: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    return _DERIVATIVES[activation](dy * up, gate), dy * ACTIVATIONS[activation](gate)


# Samples and references


def _sample_norm(spec: NormSpec, samples: Samples) -> tuple[Tensor | Norm, ...]:
    x, other = (samples.floats(spec.rows, spec.width, dtype=spec.dtype) for _ in range(2))
    norm = Norm(samples.floats(spec.width, dtype=spec.weight_dtype), eps=0.125, offset=1.0)
    if spec.kernel == "rms_norm_back":
        return other, x, samples.floats(spec.rows), norm
    return (x, norm) if spec.kernel == "rms_norm" else (x, other, norm)


def _exact_norm(spec: NormSpec, x: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    """A kernel computes in float32, and rounds once."""
    return normalized(x.double(), norm)


def _exact_add_norm(spec: NormSpec, x: Tensor, other: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of the rounded sum, and that sum."""
    total = (x.double() + other).to(spec.dtype).double()
    return normalized(total, norm)[0], total


def _exact_norm_back(
    spec: NormSpec, dy: Tensor, x: Tensor, factors: Tensor, norm: Norm
) -> tuple[Tensor, Tensor | None]:
    return norm_gradients(dy.double(), x.double(), factors, norm, spec.trained)


def _sample_gate(spec: GateSpec, samples: Samples) -> tuple[Tensor, ...]:
    operands = range(2 if spec.kernel == "gate" else 3)
    return tuple(samples.floats(spec.rows, spec.width, dtype=spec.dtype, most=4) for _ in operands)


def _exact_gate(spec: GateSpec, gate: Tensor, up: Tensor) -> Tensor:
    return _gate(spec, gate.double(), up.double())


def _exact_gate_back(spec: GateSpec, dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`. A kernel may write them over these two."""
    return gate_gradients(dy.double(), gate.double(), up.double(), spec.activation)


# In plain torch


def _norm(spec: NormSpec, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    y, factors = normalized(x.float(), norm)
    return y.to(spec.dtype), factors


def _add_norm(spec: NormSpec, x: Tensor, other: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    total = x + other
    return _norm(spec, total, norm)[0], total


def _norm_back(
    spec: NormSpec, dy: Tensor, x: Tensor, factors: Tensor, norm: Norm
) -> tuple[Tensor, Tensor | None]:
    dx, dweight = norm_gradients(dy.float(), x.float(), factors, norm, spec.trained)
    return dx.to(spec.dtype), None if dweight is None else dweight.to(spec.weight_dtype)


def _gate(spec: GateSpec, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[spec.activation](gate) * up


def _gate_back(spec: GateSpec, dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dgate, dup = gate_gradients(dy.float(), gate.float(), up, spec.activation)
    return dgate.to(spec.dtype), dup.to(spec.dtype)


DEFINITIONS["rms_norm"] = Definition(_sample_norm, _exact_norm, _norm)
DEFINITIONS["add_rms_norm"] = Definition(_sample_norm, _exact_add_norm, _add_norm)
DEFINITIONS["rms_norm_back"] = Definition(_sample_norm, _exact_norm_back, _norm_back)
DEFINITIONS["gate"] = Definition(_sample_gate, _exact_gate, _gate)
DEFINITIONS["gate_back"] = Definition(_sample_gate, _exact_gate_back, _gate_back)
