"""The backward pass: by kernels, or in plain torch where they cannot follow a derivative."""

from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn.functional import linear

from safeq.backends.adapter import Adapter
from safeq.backends.dispatch import Kernel, Kernels, dispatcher
from safeq.backends.dropout import MaskKind
from safeq.backends.launch import Groups, Launch, Segment, ready, ready_adapter
from safeq.backends.specs import ComputeDtypes, Grouping, row_bucket
from safeq.backends.specs.adapter import AdapterSpec
from safeq.ops.planning import plan_for, run_matmul
from safeq.weights import QuantizedWeight
from safeq.weights import dequantize as dequantize_in_torch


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

    project_narrow: Kernel
    wide_gradient: Kernel | None = None
    narrow_gradient: Kernel | None = None


class GradientRequest(NamedTuple):
    """Asks for a `GradientPlan`; without a wide side, for the narrow one's projection alone."""

    device: torch.device
    rows: int
    dtypes: ComputeDtypes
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
                "outer", profile, self.dtypes.on(profile), self.rows, side.width, side.dtype,
                self.rank, self.factor_dtype, side.is_a, self.mask if side.is_a else None,
                groups=self.groups,
            )  # fmt: skip

        project = kernels(outer(self.narrow)._replace(kernel="project"))
        if self.wide is None:
            return GradientPlan(project)
        both = kernels(outer(self.wide)._replace(projects=True))
        return GradientPlan(project, both, kernels(outer(self.narrow)))


def _plan(
    narrow: Tensor, narrow_is_a: bool, wide: Tensor | None, adapter: Adapter, dtypes: ComputeDtypes,
    groups: Groups | None,
) -> GradientPlan:  # fmt: skip
    rows = narrow.numel() // narrow.shape[-1] if groups is None else len(groups.experts)
    request = GradientRequest(
        narrow.device, row_bucket(rows), dtypes, adapter.B.shape[-1], adapter.B.dtype,
        adapter.mask.kind if adapter.mask else None, groups and Grouping.of(groups),
        Side(narrow.shape[-1], narrow.dtype, narrow_is_a),
        None if wide is None else Side(wide.shape[-1], wide.dtype, not narrow_is_a),
    )  # fmt: skip
    return dispatcher.plans.get(request) or plan_for(request)


def project(
    t: Tensor, is_a: bool, adapter: Adapter, dtypes: ComputeDtypes, groups: Groups | None
) -> Tensor:
    """scaling * t A^T or scaling * t B, for a ready adapter."""
    return _plan(t, is_a, None, adapter, dtypes, groups).project_narrow.run(
        ready(t), adapter, groups
    )


def _factor_gradients(
    sides: dict[str, Tensor], adapter: Adapter, dtypes: ComputeDtypes, groups: Groups | None,
    wanted: Wanted, xa: Tensor | None,
) -> tuple[dict[str, Tensor], dict[str, Tensor | None]]:  # fmt: skip
    """The gradients and the projections. These and `sides` are keyed by their factor, A or B."""
    # If x's projection is known, each side is read once whichever is wider.
    a_first = xa is not None or sides["A"].shape[-1] <= sides["B"].shape[-1]
    narrow, wide = ("A", "B") if a_first else ("B", "A")
    plan = _plan(sides[narrow], a_first, sides[wide], adapter, dtypes, groups)
    assert plan.wide_gradient and plan.narrow_gradient
    projected = plan.project_narrow.run(sides[narrow], adapter, groups) if xa is None else xa
    gradient, other = plan.wide_gradient.run(sides[wide], projected, adapter, groups)
    found = {wide: gradient}
    if other is not None and (wanted.A if a_first else wanted.B):
        found[narrow], _ = plan.narrow_gradient.run(sides[narrow], other, adapter, groups)
    return found, {narrow: projected, wide: other}


def gradients(
    dy: Tensor, x: Tensor | None, x_shape: tuple[int, ...], x_dtype: torch.dtype,
    weight: QuantizedWeight, adapter: Adapter | None, dtypes: ComputeDtypes, wanted: Wanted,
    groups: Groups | None = None, transposed: bool = False, xa: Tensor | None = None,
    in_int8: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """dX, dA and dB, each None unless wanted. x is needed only for the last two.

    `transposed` says that the forward matmul was, so that dY is what meets A. `xa` is its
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
            found, projections = _factor_gradients(sides, adapter, dtypes, groups, wanted, xa)
            back = projections[meets_dy]
        elif wanted.x:
            back = project(dy, transposed, adapter, dtypes, groups)
    if wanted.x:
        dx = dy.new_empty(*dy.shape[:-1], x_shape[-1], dtype=x_dtype)
        launch = Launch(dy, (Segment(dx, weight, None, adapter, back),), groups)
        run_matmul(launch, dtypes, not transposed, in_int8)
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


def output_in_torch(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    adapter: Adapter | None,
    dtypes: ComputeDtypes,
) -> Tensor:
    """The layer in differentiable torch, which a transform can follow too."""
    bias = None if bias is None else bias.to(dtypes.matmul)
    y = linear(x.to(dtypes.matmul), dequantize_in_torch(weight, dtypes.dequantized), bias)
    if adapter is None:
        return y
    inputs, A, B = (t.to(dtypes.adapter) for t in (x, adapter.A, adapter.B))
    if adapter.mask is not None:
        inputs = inputs * adapter.mask.factors(inputs.reshape(-1, x.shape[-1])).view(x.shape)
    return y.float() + adapter.scaling * linear(linear(inputs, A), B).float()


def gradients_in_torch(
    dy: Tensor, x: Tensor | None, x_shape: tuple[int, ...], x_dtype: torch.dtype,
    weight: QuantizedWeight, adapter: Adapter | None, dtypes: ComputeDtypes, wanted: Wanted,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """dX, dA and dB, for `create_graph` and `is_grads_batched`."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        if x is None:  # dX does not depend on it
            x = weight.data.new_zeros(x_shape, dtype=x_dtype).requires_grad_()
        # Views, so that no path through an earlier use of the same tensors is counted.
        own: list[Any] = [x.view_as(x)]
        if adapter is not None:
            adapter = adapter._replace(
                A=adapter.A.view_as(adapter.A), B=adapter.B.view_as(adapter.B)
            )
            own += adapter.A, adapter.B
        y, inputs = (
            output_in_torch(own[0], weight, None, adapter, dtypes),
            list(compress(own, wanted)),
        )
        found = iter(inputs and grad(y, inputs, dy.to(y.dtype), create_graph=create_graph))
    return tuple(next(found) if want else None for want in wanted)
