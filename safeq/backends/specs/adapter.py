"""The adapter's own kernels: matmuls of a wide tensor t with A or B, under the dropout mask.

`xa` is float32 [rows, rank]: scaling * x A^T, or going back, scaling * dY B.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safeq.backends import oracle
from safeq.backends.adapter import Adapter
from safeq.backends.device import DeviceProfile
from safeq.backends.dropout import MaskKind
from safeq.backends.launch import Groups
from safeq.backends.oracle import Samples
from safeq.backends.specs import (
    DEFINITIONS,
    ComputeDtypes,
    Definition,
    Grouping,
    Launcher,
    SegmentSpec,
    shorten,
)


class AdapterSpec(NamedTuple):
    kernel: Literal["project", "outer", "expand"]
    profile: DeviceProfile
    dtypes: ComputeDtypes
    rows: int
    width: int
    dtype: torch.dtype  # of the [rows, width] tensor
    rank: int
    factor_dtype: torch.dtype
    is_a: bool  # which of the two factors it takes
    mask: MaskKind | None = None
    projects: bool = False
    accumulates: bool = False
    groups: Grouping | None = None
    # Several problems of one rank in one launch; `width` is then the largest. Each operand but the
    # groups, and each result, is a tuple with an entry for each. "expand" has no such form.
    segments: tuple[SegmentSpec, ...] = ()

    @staticmethod
    def shared(specs: Sequence["AdapterSpec"]) -> "AdapterSpec":
        """They can share a launch if the result's `each` gives them back."""
        if len(specs) == 1:
            return specs[0]
        segments = tuple(SegmentSpec(spec.width, specs[0].rank) for spec in specs)
        return specs[0]._replace(width=max(spec.width for spec in specs), segments=segments)

    def each(self) -> tuple["AdapterSpec", ...]:
        each = (self._replace(width=s.width, rank=s.rank, segments=()) for s in self.segments)
        return tuple(each) or (self,)

    def miniature(self) -> "AdapterSpec":
        if self.segments:
            return AdapterSpec.shared([own.miniature() for own in self.each()])
        groups = self.groups and self.groups.miniature()
        return self._replace(rows=19, width=shorten(self.width), groups=groups)


def in_turn(launchers: Sequence[Launcher], *operands: Any) -> tuple[Any, ...]:
    """Does what a kernel with segments does, with a launcher for each."""
    groups, results = operands[-1], []
    for run, own in zip(launchers, zip(*operands[:-1], strict=True), strict=True):
        results.append(run(*own, groups))
    return tuple(zip(*results, strict=True) if type(results[0]) is tuple else results)


def _with_segments(one: Callable[..., Any]) -> Callable[..., Any]:
    def run(spec: AdapterSpec, *operands: Any) -> Any:
        if not spec.segments:
            return one(spec, *operands)
        return in_turn([partial(one, own) for own in spec.each()], *operands)

    return run


# Samples and references


def _sample(spec: AdapterSpec, samples: Samples) -> tuple[Any, ...]:
    if spec.segments:
        ts, *others, _ = zip(*(_sample(own, samples) for own in spec.each()), strict=True)
        return ts[:1] * len(ts) if spec.is_a else ts, *others, None
    groups = samples.groups(spec.groups, spec.rows)
    adapter = samples.adapter(spec, spec.width, spec.width, spec.mask)
    xa = samples.floats(spec.rows, spec.rank)
    if spec.kernel == "expand":
        return samples.floats(spec.rows, spec.width, dtype=spec.dtype), xa, adapter, groups
    t = samples.inputs(spec.rows, spec.width, spec.dtype, groups)
    return (t, adapter, groups) if spec.kernel == "project" else (t, xa, adapter, groups)


def _masked(spec: AdapterSpec, t: Tensor, adapter: Adapter) -> Tensor:
    return t * adapter.mask.factors(t) if spec.mask and adapter.mask else t


def _exact_project(spec: AdapterSpec, t: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
    """scaling * mask(t) A^T, or scaling * t B."""
    factor = adapter.A.mT if spec.is_a else adapter.B
    return adapter.scaling * oracle.times(
        _masked(spec, oracle.rows(t, groups), adapter), factor, groups
    )


def _exact_outer(
    spec: AdapterSpec, t: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
) -> tuple[Tensor, Tensor | None]:
    """The factor's gradient, mask(t)^T xa, and if the spec projects, t's projection too."""
    wide, thin = _masked(spec, oracle.rows(t, groups), adapter), xa.double()
    if groups is not None:
        thin = thin * (groups.experts == torch.arange(groups.size)[:, None])[..., None]
    gradient = thin.mT @ wide if spec.is_a else wide.T @ thin
    return gradient, _exact_project(spec, t, adapter, groups) if spec.projects else None


def _exact_expand(
    spec: AdapterSpec, out: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
) -> Tensor:
    """out = mask(xa A) or xa B^T, plus what it held if the spec accumulates."""
    term = oracle.times(xa.double(), adapter.A if spec.is_a else adapter.B.mT, groups)
    return _masked(spec, term, adapter) + (out.double() if spec.accumulates else 0)


# In plain torch


def _as(t: Tensor, dtype: torch.dtype) -> Tensor:
    """`t.to(dtype)`, which takes microseconds even when it does nothing."""
    return t if t.dtype is dtype else t.to(dtype)


def narrowed_xa(
    xa: Tensor, dtype: torch.dtype, adapter: Adapter, is_a: bool
) -> tuple[Tensor, float]:
    """xa in that dtype, and what to multiply its product by. What meets A is a gradient."""
    headroom = adapter.headroom if dtype == torch.float16 and not is_a else 1.0
    return _as(xa if headroom == 1 else xa / headroom, dtype), headroom


def _matrix(spec: AdapterSpec, t: Tensor, adapter: Adapter) -> Tensor:
    """Under the mask, if the spec has one."""
    return _masked(spec, _as(t.view(-1, spec.width), spec.dtypes.adapter), adapter)


def _thin(spec: AdapterSpec, adapter: Adapter) -> Tensor:
    """A or B as [width, rank]."""
    return _as(adapter.A.mT if spec.is_a else adapter.B, spec.dtypes.adapter)


def _times(t: Tensor, matrices: Tensor, groups: Groups | None) -> Tensor:
    """Each row times the matrix, or times its expert's."""
    if groups is None:
        return t @ matrices
    result = t.new_zeros(len(groups.experts), matrices.shape[-1])
    for expert, rows in groups.members():
        result.index_copy_(0, rows, groups.take(t, rows) @ matrices[expert])
    return result


def _projection(spec: AdapterSpec, wide: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
    return _as(_times(wide, _thin(spec, adapter), groups), torch.float32).mul_(adapter.scaling)


def _project(spec: AdapterSpec, t: Tensor, adapter: Adapter, groups: Groups | None) -> Tensor:
    return _projection(spec, _matrix(spec, t, adapter), adapter, groups)


def _outer(
    spec: AdapterSpec, t: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
) -> tuple[Tensor, Tensor | None]:
    def product(wide: Tensor, thin: Tensor) -> Tensor:
        return thin.T @ wide if spec.is_a else wide.T @ thin

    wide = _matrix(spec, t, adapter)
    thin, headroom = narrowed_xa(xa, spec.dtypes.adapter, adapter, spec.is_a)
    if groups is None:
        gradient = _as(product(wide, thin), spec.factor_dtype)
    else:
        factor = adapter.A if spec.is_a else adapter.B
        gradient = factor.new_zeros(factor.shape)
        for expert, rows in groups.members():
            gradient[expert] = product(groups.take(wide, rows), groups.take(thin, rows))
    projected = _projection(spec, wide, adapter, groups) if spec.projects else None
    return gradient if headroom == 1 else gradient.mul_(headroom), projected


def _expand(
    spec: AdapterSpec, out: Tensor, xa: Tensor, adapter: Adapter, groups: Groups | None
) -> None:
    target, up = out.data.view(-1, spec.width), _thin(spec, adapter).mT
    xa, headroom = narrowed_xa(xa, spec.dtypes.adapter, adapter, spec.is_a)
    if not spec.mask and groups is None and xa.dtype == out.dtype:
        target.addmm_(xa, up, beta=int(spec.accumulates), alpha=headroom)
    else:
        term = _matrix(spec, _times(xa, up, groups), adapter)
        (target if spec.accumulates else target.zero_()).add_(term, alpha=headroom)


DEFINITIONS["project"] = Definition(
    _sample, _with_segments(_exact_project), _with_segments(_project)
)
DEFINITIONS["outer"] = Definition(_sample, _with_segments(_exact_outer), _with_segments(_outer))
DEFINITIONS["expand"] = Definition(_sample, _exact_expand, _expand)
