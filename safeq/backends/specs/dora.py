"""DoRA's kernels: the norm of each row of W + scaling B A, and a scale for each output."""

import functools
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from safeq.backends import oracle
from safeq.backends.adapter import Adapter
from safeq.backends.device import DeviceProfile
from safeq.backends.oracle import Samples
from safeq.backends.specs import DEFINITIONS, ComputeDtypes, Definition, shorten
from safeq.backends.specs.weight import Dequantizer, WeightSpec, sample_weight
from safeq.weights import Format, QuantizedWeight, slices
from safeq.weights import dequantize as dequantize_in_torch


class ScaleSpec(NamedTuple):
    kernel: Literal["scale", "scale_back"]
    profile: DeviceProfile
    width: int
    z_dtype: torch.dtype
    out_dtype: torch.dtype  # of the scaled z, and of its gradient
    bias_dtype: torch.dtype | None = None
    rows: int = 0

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.z_dtype if self.kernel == "scale" else self.out_dtype,)

    def miniature(self) -> "ScaleSpec":
        return self._replace(rows=19, width=shorten(self.width))


@functools.cache
def norms_spec(
    profile: DeviceProfile,
    form: Format,
    dtypes: ComputeDtypes,
    rank: int,
    factor_dtype: torch.dtype,
) -> WeightSpec:
    dtypes = dtypes.on(profile)
    # Rounded as peft's copy would be, or for a float32 one as the matmul's, which is quicker.
    if not (form.dtype == torch.float32 and dtypes.dequantized == torch.bfloat16):
        dtypes = dtypes._replace(dequantized=form.dtype)
    return WeightSpec("norms", profile, form, dtypes, rank, factor_dtype)


# Samples and references


def _sample_scale(spec: ScaleSpec, samples: Samples) -> tuple[Tensor | None, ...]:
    z = samples.floats(spec.rows, spec.width, dtype=spec.z_dtype)
    out = samples.floats(spec.rows, spec.width, dtype=spec.out_dtype)
    dora_scale = samples.floats(spec.width)
    bias = samples.floats(spec.width, dtype=spec.bias_dtype) if spec.bias_dtype else None
    return (out, z, dora_scale, bias) if spec.kernel == "scale" else (out, z, dora_scale)


def _exact_norms(spec: WeightSpec, weight: QuantizedWeight, adapter: Adapter) -> Tensor:
    """In float32, with W rounded to `dtypes.dequantized` first."""
    delta = adapter.scaling * adapter.B.double() @ adapter.A.double()
    return (oracle.dequantize(weight).to(spec.dtypes.dequantized) + delta).norm(dim=1)


def _exact_scale(
    spec: ScaleSpec, out: Tensor, z: Tensor, dora_scale: Tensor, bias: Tensor | None
) -> Tensor:
    """out = z * dora_scale + bias, for a float32 scale in each column, rounded once."""
    return z.double() * dora_scale + (0 if bias is None else bias)


def _exact_scale_back(
    spec: ScaleSpec, dy: Tensor, z: Tensor, dora_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of z, in its dtype, and of the scale."""
    return dy.double() * dora_scale, (oracle.rows(dy, None) * oracle.rows(z, None)).sum(0)


# In plain torch


def norms_in_torch(
    spec: WeightSpec, weight: QuantizedWeight, adapter: Adapter,
    dequantize: Dequantizer = dequantize_in_torch,
) -> Tensor:  # fmt: skip
    """A slice of the weight at a time."""
    A, B = adapter.A.float(), adapter.B.float()
    out, start = A.new_empty(len(B)), 0
    for part in slices(weight, spec.profile.chunk):
        rows = slice(start, start := start + part.format.out_features)
        sums = (
            dequantize(part, spec.dtypes.dequantized)
            .float()
            .addmm_(B[rows], A, alpha=adapter.scaling)
        )
        torch.linalg.vector_norm(sums, dim=1, out=out[rows])
    return out


def _scale(
    spec: ScaleSpec, out: Tensor, z: Tensor, dora_scale: Tensor, bias: Tensor | None
) -> None:
    if bias is None:
        torch.mul(z, dora_scale, out=out.data)
    else:
        torch.addcmul(bias, z, dora_scale, out=out.data)


def _scale_back(
    spec: ScaleSpec, dy: Tensor, z: Tensor, dora_scale: Tensor
) -> tuple[Tensor, Tensor]:
    # In float16 the products could overflow under a loss scale.
    sums = z.to(torch.float32, copy=True).mul_(dy).view(-1, spec.width).sum(0)
    return torch.mul(dy, dora_scale, out=torch.empty_like(z)), sums


DEFINITIONS["norms"] = Definition(sample_weight, _exact_norms, norms_in_torch)
DEFINITIONS["scale"] = Definition(_sample_scale, _exact_scale, _scale)
DEFINITIONS["scale_back"] = Definition(_sample_scale, _exact_scale_back, _scale_back)
