"""The kernels that move and add up the rows of a mixture of experts, and reorder its adapter."""

from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safeq.backends import oracle
from safeq.backends.device import CPU_CHUNK, DeviceProfile
from safeq.backends.launch import Groups
from safeq.backends.oracle import Samples
from safeq.backends.specs import DEFINITIONS, Definition, Grouping, shorten

# Of n k / (n + k), estimated and not measured. For an expert this narrow, moving its rows to and
# from torch's grouped matmul costs more than that matmul saves, so it is fused at every length.
NARROW_EXPERT = 1024

Order = tuple[int, ...]  # a tensor's axes as they lie in memory, the slowest first


class MoveSpec(NamedTuple):
    kernel: Literal["gather", "scatter"]
    profile: DeviceProfile
    width: int
    dtype: torch.dtype  # of what is read
    out_dtype: torch.dtype
    rows: int = 0

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.dtype,)

    def miniature(self) -> "MoveSpec":
        return self._replace(rows=19, width=shorten(self.width))


class CombineSpec(NamedTuple):
    profile: DeviceProfile
    width: int
    dtype: torch.dtype  # of the rows and of their sums
    weights_dtype: torch.dtype
    rows: int = 0
    kernel: Literal["combine"] = "combine"

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.dtype,)

    def miniature(self) -> "CombineSpec":
        return self._replace(rows=19, width=shorten(self.width))


class TransposeSpec(NamedTuple):
    """A copy of a stack of matrices, between two orders that leave no gaps."""

    profile: DeviceProfile
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: Order
    out_order: Order
    rows: int = 0
    kernel: Literal["transpose"] = "transpose"

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.dtype,)

    def miniature(self) -> "TransposeSpec":
        return self._replace(shape=tuple(min(size, 17 + (size - 1) % 16) for size in self.shape))


def strides_of(shape: tuple[int, ...], order: Order) -> tuple[int, ...]:
    faster = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    return tuple(prod(shape[axis] for axis in axes) for axes in faster)


# Samples and references


def _sample_move(spec: MoveSpec, samples: Samples) -> tuple[Any, ...]:
    groups = samples.groups(Grouping(4, sorted=True), spec.rows)
    t = samples.inputs(
        spec.rows, spec.width, spec.dtype, groups if spec.kernel == "gather" else None
    )
    return samples.floats(spec.rows, spec.width, dtype=spec.out_dtype), t, groups, 2, 4


def _sample_combine(spec: CombineSpec, samples: Samples) -> tuple[Tensor, Tensor]:
    y = samples.floats(spec.rows * oracle.CHOICES, spec.width, dtype=spec.dtype)
    return y, samples.floats(spec.rows, oracle.CHOICES, dtype=spec.weights_dtype)


def _sample_transpose(spec: TransposeSpec, samples: Samples) -> tuple[Tensor, ...]:
    strides = (strides_of(spec.shape, order) for order in (spec.out_order, spec.order))
    return tuple(
        samples.floats(*spec.shape, dtype=spec.dtype).as_strided(spec.shape, own) for own in strides
    )


def _exact_move(
    spec: MoveSpec, out: Tensor, t: Tensor, groups: Groups, first: int, stop: int
) -> Tensor:
    """For the sorted rows of the experts from `first` up to `stop`.

    "gather" copies them from t to the top of `out`. "scatter" adds them from the top of t to their
    places in `out`.
    """
    rows = torch.cat([(groups.experts == expert).nonzero()[:, 0] for expert in range(first, stop)])
    result = out.to(torch.float64, copy=True)
    if spec.kernel == "gather":
        result[: len(rows)] = oracle.rows(t, groups)[rows]
    else:
        result[rows] += t[: len(rows)]
    return result


def _exact_combine(spec: CombineSpec, y: Tensor, weights: Tensor) -> Tensor:
    """Each token's rows of y times its weights [tokens, choices], summed in float32."""
    return (y.double().view(*weights.shape, -1) * weights.double()[..., None]).sum(1)


# In plain torch


def _move(spec: MoveSpec, out: Tensor, t: Tensor, groups: Groups, first: int, stop: int) -> None:
    assert groups.order is not None and groups.offsets is not None
    rows = groups.order[int(groups.offsets[first]) : int(groups.offsets[stop])].long()
    if spec.kernel == "gather":
        out[: len(rows)] = groups.take(t, rows)
    else:
        out.data[rows] += t[: len(rows)]


def _combine(spec: CombineSpec, y: Tensor, weights: Tensor) -> Tensor:
    choices, weights = y.view(*weights.shape, spec.width), weights.float()[..., None]
    if y.numel() <= CPU_CHUNK:
        return (choices * weights).sum(1).to(y.dtype)
    sums = choices[:, 0] * weights[:, 0]  # one choice at a time needs no float32 copy of y
    for choice in range(1, choices.shape[1]):
        sums.addcmul_(choices[:, choice], weights[:, choice])
    return sums.to(y.dtype)


def _transpose(spec: TransposeSpec, out: Tensor, t: Tensor) -> None:
    out.copy_(t)


DEFINITIONS["gather"] = DEFINITIONS["scatter"] = Definition(_sample_move, _exact_move, _move)
DEFINITIONS["combine"] = Definition(_sample_combine, _exact_combine, _combine)
DEFINITIONS["transpose"] = Definition(_sample_transpose, lambda spec, out, t: t, _transpose)
