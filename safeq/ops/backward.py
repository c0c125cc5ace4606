"""The backward pass: by kernels, or in plain torch where they cannot follow a derivative."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn.functional import linear

from safeq.backends.adapter import Adapter
from safeq.backends.dispatch import Kernels, dispatcher
from safeq.backends.dropout import MaskKind
from safeq.backends.launch import Groups, Launch, Segment, ready, ready_adapter
from safeq.backends.specs import ComputeDtypes, Grouping, Launcher, row_bucket
from safeq.backends.specs.adapter import AdapterSpec
from safeq.ops.expert_plans import ready_factors
from safeq.ops.planning import plan_for, run_matmul
from safeq.ops.plans import together
from safeq.ops.sharing import run_shared
from safeq.weights import QuantizedWeight
from safeq.weights import dequantize as dequantize_in_torch

Gradients = tuple[Tensor | None, list[Tensor | None]]  # dX, and dA and dB of each output in turn


class Output(NamedTuple):
    """One of the outputs that were computed from x."""

    dy: Tensor
    weight: QuantizedWeight
    adapter: Adapter | None
    wants_a: bool
    wants_b: bool
    xa: Tensor | None = None  # the forward pass kept it for every adapter, or for none


class Side(NamedTuple):
    """The tensor that meets A (the layer's input) or B (its output's gradient)."""

    width: int
    dtype: torch.dtype
    is_a: bool


@dataclass(frozen=True, slots=True)
class GradientPlan:
    """Each factor's gradient needs the other side's projection. The wider is read only once."""

    project_narrow: Launcher  # these take tuples, with an entry for each adapter
    wide_gradient: Launcher | None = None
    narrow_gradient: Launcher | None = None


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
    others: tuple[tuple[Any, ...], ...] = ()  # further adapters, from `rank` to `wide`

    def build(self, kernels: Kernels) -> GradientPlan:
        each = [self, *(GradientRequest(*self[:3], *fields) for fields in self.others)]
        narrow = [request._outer(request.narrow) for request in each]
        project = together([spec._replace(kernel="project") for spec in narrow], kernels)
        wide = [r._outer(r.wide)._replace(projects=True) for r in each if r.wide]
        if not wide:
            return GradientPlan(project)
        return GradientPlan(project, together(wide, kernels), together(narrow, kernels))

    def _outer(self, side: Side) -> AdapterSpec:
        profile, (width, dtype, is_a) = dispatcher.profile(self.device), side
        return AdapterSpec(
            "outer", profile, self.dtypes.on(profile), self.rows, width, dtype, self.rank,
            self.factor_dtype, is_a, self.mask if is_a else None, groups=self.groups,
        )  # fmt: skip


def _plan(
    narrow: Sequence[Tensor], narrow_is_a: bool, wide: Sequence[Tensor] | None,
    adapters: Sequence[Adapter], dtypes: ComputeDtypes, groups: Groups | None,
) -> GradientPlan:  # fmt: skip
    t, grouping = narrow[0], groups and Grouping.of(groups)
    rows = t.numel() // t.shape[-1] if groups is None else len(groups.experts)
    each = []
    for i, adapter in enumerate(adapters):
        B, mask = adapter.B, adapter.mask
        each.append((
            B.shape[-1], B.dtype, mask and mask.kind, grouping,
            (narrow[i].shape[-1], narrow[i].dtype, narrow_is_a),
            wide and (wide[i].shape[-1], wide[i].dtype, not narrow_is_a),
        ))  # fmt: skip
    # Plain tuples find the plan of an equal request, and are quicker to make.
    request: Any = t.device, row_bucket(rows), dtypes, *each[0], tuple(each[1:])
    return dispatcher.plans.get(request) or plan_for(GradientRequest(*request))


def project(
    ts: Sequence[Tensor], is_a: bool, adapters: Sequence[Adapter], dtypes: ComputeDtypes,
    groups: Groups | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """scaling * t A^T or scaling * t B for each pair, all of which are ready."""
    plan = _plan(ts, is_a, None, adapters, dtypes, groups)
    return plan.project_narrow(tuple(ts), tuple(adapters), groups)


def _factor_gradients(
    meet_a: tuple[Tensor, ...], meet_b: tuple[Tensor, ...], outputs: list[Output],
    adapters: tuple[Adapter, ...], dtypes: ComputeDtypes, groups: Groups | None,
) -> tuple[Any, Any, Any, Any]:  # fmt: skip
    """For all adapters: dA, dB, and the projections of what meets A and of what meets B."""
    *_, wants_a, wants_b, kept = zip(*outputs, strict=True)
    is_kept = kept[0] is not None
    # If x's projection is known, each side is read once whichever is wider.
    a_first = is_kept or meet_a[0].shape[-1] <= max([t.shape[-1] for t in meet_b])
    narrow, wide = (meet_a, meet_b) if a_first else (meet_b, meet_a)
    plan = _plan(narrow, a_first, wide, adapters, dtypes, groups)
    assert plan.wide_gradient and plan.narrow_gradient
    projected = kept if is_kept else plan.project_narrow(narrow, adapters, groups)
    (of_wide, other), of_narrow = plan.wide_gradient(wide, projected, adapters, groups), None
    if True in (wants_a if a_first else wants_b):
        of_narrow, _ = plan.narrow_gradient(narrow, other, adapters, groups)
    if a_first:
        return of_narrow, of_wide, projected, other
    return of_wide, of_narrow, other, projected


def gradients(
    outputs: Sequence[Output], x: Tensor | None, x_shape: tuple[int, ...], x_dtype: torch.dtype,
    wants_x: bool, dtypes: ComputeDtypes, groups: Groups | None = None, transposed: bool = False,
    in_int8: bool = False,
) -> Gradients:  # fmt: skip
    """Each is None unless wanted. x is needed only for dA and dB.

    `transposed` says that the forward matmul was, so that dY is what meets A.
    """
    factors: list[Tensor | None] = []
    first = outputs[0].dy
    if not first.numel():
        for _, _, adapter, wants_a, wants_b, _ in outputs:
            factors.append(adapter.A.new_zeros(adapter.A.shape) if adapter and wants_a else None)
            factors.append(adapter.B.new_zeros(adapter.B.shape) if adapter and wants_b else None)
        return first.new_zeros(x_shape, dtype=x_dtype) if wants_x else None, factors

    groups, in_order = groups and groups.sorted(), ready_factors if groups else ready_adapter
    dys, adapted = [], []
    adapters: tuple[Adapter, ...] = ()
    adapted_dys: tuple[Tensor, ...] = ()
    for output in outputs:
        dys.append(ready(output.dy))
        if output.adapter:
            adapted.append(output)
            adapters, adapted_dys = (*adapters, in_order(output.adapter)), (*adapted_dys, dys[-1])
    dAs: Any = ()
    dBs: Any = ()
    backs: Any = ()
    if adapters and x is not None:
        xs = (ready(x),) * len(adapters)
        sides = (adapted_dys, xs) if transposed else (xs, adapted_dys)
        dAs, dBs, *projections = _factor_gradients(*sides, adapted, adapters, dtypes, groups)
        backs = projections[0 if transposed else 1]
    elif adapters and wants_x:
        backs = project(adapted_dys, transposed, adapters, dtypes, groups)

    dx = first.new_empty(*first.shape[:-1], x_shape[-1], dtype=x_dtype) if wants_x else None
    segments: tuple[Segment, ...] = ()
    i, is_shared = -1, len(outputs) > 1  # i counts the adapters
    for j, (_, weight, adapter, wants_a, wants_b, _) in enumerate(outputs):
        i += adapter is not None
        factors += dAs[i] if wants_a else None, dBs[i] if wants_b else None
        if dx is not None:
            own, back = (None, None) if adapter is None else (adapters[i], backs[i])
            segments += (Segment(dx, weight, None, own, back, dys[j] if is_shared else None),)
    if dx is None:
        return None, factors
    if is_shared:
        run_shared(Launch(dys[0], segments), dtypes, in_int8)
    else:
        run_matmul(Launch(dys[0], segments, groups), dtypes, not transposed, in_int8)
    if groups is not None and len(dx) != x_shape[0]:  # a token's row fed all of its choices
        dx = dx.view(x_shape[0], -1, x_shape[1]).sum(1, dtype=x_dtype)
    return dx, factors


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
    outputs: Sequence[Output], x: Tensor | None, x_shape: tuple[int, ...], x_dtype: torch.dtype,
    wants_x: bool, dtypes: ComputeDtypes,
) -> Gradients:  # fmt: skip
    """For `create_graph` and `is_grads_batched`."""
    create_graph, data = torch.is_grad_enabled(), outputs[0].weight.data
    with torch.enable_grad(), torch.autocast(data.device.type, enabled=False):
        if x is None:  # dX does not depend on it
            x = data.new_zeros(x_shape, dtype=x_dtype).requires_grad_()
        # Views, so that no path through an earlier use of the same tensors is counted.
        own: list[Any] = [x.view_as(x)]
        wanted, ys, dys = [wants_x], [], []
        for dy, weight, adapter, wants_a, wants_b, _ in outputs:
            if adapter is not None:
                A, B = adapter.A, adapter.B
                adapter = adapter._replace(A=A.view_as(A), B=B.view_as(B))
            own += (adapter.A, adapter.B) if adapter else (None, None)
            wanted += wants_a, wants_b
            if wants_x or wants_a or wants_b:
                ys.append(output_in_torch(own[0], weight, None, adapter, dtypes))
                dys.append(dy.to(ys[-1].dtype))
        inputs = list(compress(own, wanted))
        found = iter(inputs and grad(ys, inputs, dys, create_graph=create_graph))
    dx, *factors = (next(found) if want else None for want in wanted)
    return dx, factors
