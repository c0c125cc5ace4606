"""The backward pass, outside autograd."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.alignment import ready
from safeq.backends.dispatch import Kernel, dispatcher
from safeq.backends.interface import Outer, Project
from safeq.backends.sizes import row_bucket
from safeq.backends.specs import AdapterSpec, Grouping, Math
from safeq.dropout import MaskKind
from safeq.groups import Groups
from safeq.ops.planning import Kernels, multiply, plan_for
from safeq.weights import QuantizedWeight


class Wanted(NamedTuple):
    x: bool
    A: bool
    B: bool


class Side(NamedTuple):
    """The tensor that meets A (the layer's input) or B (its output's gradient)."""

    width: int
    dtype: torch.dtype
    is_a: bool


@dataclass(frozen=True, slots=True)
class GradientPlan:
    """Each factor's gradient needs the other side's projection. The wider is read only once."""

    project_narrow: Kernel[Project]
    wide_gradient: Kernel[Outer] | None = None
    narrow_gradient: Kernel[Outer] | None = None


class Gradients(NamedTuple):
    """Asks for a `GradientPlan`; without a wide side, for the narrow one's projection alone."""

    device: torch.device
    rows: int
    math: Math
    rank: int
    factor_dtype: torch.dtype
    mask: MaskKind | None
    groups: Grouping | None
    narrow: Side
    wide: Side | None

    def build(self, kernels: Kernels) -> GradientPlan:
        profile = dispatcher.profile(self.device)

        def outer(side: Side) -> AdapterSpec:
            return AdapterSpec(
                "outer", profile, self.math.on(profile), self.rows, side.width, side.dtype,
                self.rank, self.factor_dtype, side.is_a, self.mask if side.is_a else None,
                groups=self.groups,
            )  # fmt: skip

        project = kernels(outer(self.narrow)._replace(kernel="project"))
        if self.wide is None:
            return GradientPlan(project)
        both = kernels(outer(self.wide)._replace(projects=True))
        return GradientPlan(project, both, kernels(outer(self.narrow)))


def _plan(
    narrow: Tensor, narrow_is_a: bool, wide: Tensor | None, adapter: Adapter, math: Math,
    groups: Groups | None,
) -> GradientPlan:  # fmt: skip
    rows = narrow.numel() // narrow.shape[-1] if groups is None else len(groups.experts)
    request = Gradients(
        narrow.device, row_bucket(rows), math, adapter.B.shape[-1], adapter.B.dtype,
        adapter.mask.kind if adapter.mask else None, groups and Grouping.of(groups),
        Side(narrow.shape[-1], narrow.dtype, narrow_is_a),
        None if wide is None else Side(wide.shape[-1], wide.dtype, not narrow_is_a),
    )  # fmt: skip
    return dispatcher.plans.get(request) or plan_for(request)


def ready_adapter(adapter: Adapter) -> Adapter:
    A, B = ready(adapter.A), ready(adapter.B)
    return adapter if A is adapter.A and B is adapter.B else adapter._replace(A=A, B=B)


def project(t: Tensor, is_a: bool, adapter: Adapter, math: Math, groups: Groups | None) -> Tensor:
    """scaling * t A^T or scaling * t B, for a ready adapter."""
    return _plan(t, is_a, None, adapter, math, groups).project_narrow.launch(
        ready(t), adapter, groups
    )


def _factor_gradients(
    sides: dict[str, Tensor], adapter: Adapter, math: Math, groups: Groups | None, wanted: Wanted,
    xa: Tensor | None,
) -> tuple[dict[str, Tensor], dict[str, Tensor | None]]:  # fmt: skip
    """The gradients and the projections. These and `sides` are keyed by their factor, A or B."""
    # If x's projection is known, each side is read once whichever is wider.
    a_first = xa is not None or sides["A"].shape[-1] <= sides["B"].shape[-1]
    narrow, wide = ("A", "B") if a_first else ("B", "A")
    plan = _plan(sides[narrow], a_first, sides[wide], adapter, math, groups)
    assert plan.wide_gradient and plan.narrow_gradient
    projected = plan.project_narrow.launch(sides[narrow], adapter, groups) if xa is None else xa
    gradient, other = plan.wide_gradient.launch(sides[wide], projected, adapter, groups)
    found = {wide: gradient}
    if other is not None and (wanted.A if a_first else wanted.B):
        found[narrow], _ = plan.narrow_gradient.launch(sides[narrow], other, adapter, groups)
    return found, {narrow: projected, wide: other}


def gradients(
    dy: Tensor, x: Tensor | None, x_shape: tuple[int, ...], x_dtype: torch.dtype,
    weight: QuantizedWeight, adapter: Adapter | None, math: Math, wanted: Wanted,
    groups: Groups | None = None, transposed: bool = False, xa: Tensor | None = None,
    in_int8: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """dX, dA and dB, each None unless wanted. x is needed only for the last two.

    `transposed` says that the forward product was, so that dY is what meets A. `xa` is its
    projection, if that was kept.
    """
    if not dy.numel():
        return (
            dy.new_zeros(x_shape, dtype=x_dtype) if wanted.x else None,
            adapter.A.new_zeros(adapter.A.shape) if adapter and wanted.A else None,
            adapter.B.new_zeros(adapter.B.shape) if adapter and wanted.B else None,
        )
    dy, groups = ready(dy), groups and groups.sorted()
    found: dict[str, Tensor] = {}
    dx = back = None
    if adapter is not None:
        adapter = ready_adapter(adapter)
        if x is not None:
            meets_x, meets_dy = ("B", "A") if transposed else ("A", "B")
            sides = {meets_x: ready(x), meets_dy: dy}
            found, projections = _factor_gradients(sides, adapter, math, groups, wanted, xa)
            back = projections[meets_dy]
        elif wanted.x:
            back = project(dy, transposed, adapter, math, groups)
    if wanted.x:
        dx = dy.new_empty(*dy.shape[:-1], x_shape[-1], dtype=x_dtype)
        multiply(dx, dy, weight, None, adapter, back, groups, math, not transposed, in_int8)
        if groups is not None and len(dx) != x_shape[0]:  # a token's row fed all of its choices
            dx = dx.view(x_shape[0], -1, x_shape[1]).sum(1, dtype=x_dtype)
    return dx, found["A"] if wanted.A else None, found["B"] if wanted.B else None


def bias_gradient(dy: Tensor, groups: Groups | None = None) -> Tensor:
    """In float32; autograd casts it to the bias's dtype."""
    if groups is None:
        return dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32)
    members = groups.experts == torch.arange(groups.size, device=dy.device)[:, None]
    with torch.autocast(dy.device.type, enabled=False):
        return members.float() @ dy.float()
