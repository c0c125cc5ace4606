"""Choosing a plan for the weights that share a launch, and running it.

Whether they share a kernel does not depend on their adapters, so B = 0 changes no bit.
"""

from typing import Any, NamedTuple

import torch

from safeq.backends.dispatch import LIBRARIES, NAMES, Kernels, dispatcher
from safeq.backends.launch import MOST_SEGMENTS, Activation, Launch
from safeq.backends.specs import ComputeDtypes, row_bucket
from safeq.backends.specs.weight import WeightSpec
from safeq.ops.autotune import Autotuned
from safeq.ops.planning import MatmulRequest, fused_plan, plan_for, ready_segment, request_fields
from safeq.ops.plans import Fused, Plan, Separate

_MOST_GATED_ROWS = 64  # the epilogue saves a launch, which counts only for a few


class SharedPlan(NamedTuple):
    plan: Plan
    gated: bool = False  # whether it applies the activation


class SharedRequest(NamedTuple):
    device: torch.device
    rows: int
    segments: tuple[tuple[Any, ...], ...]  # each one's `request_fields`
    in_int8: bool = False
    activation: Activation | None = None

    def build(self, kernels: Kernels) -> SharedPlan:
        requests = [MatmulRequest(self.device, self.rows, *fields) for fields in self.segments]
        specs, first = [request.fused_spec() for request in requests], requests[0]
        alike = all(request.x_dtype == first.x_dtype for request in requests)
        # A GPU's fused kernel goes before rotated int8; a CPU's does not.
        fuses = alike and not (self.in_int8 and specs[0].profile.is_cpu)
        if fuses and first.out_dtype in (first.dtypes.input, torch.float32):
            gates = self.activation is not None and self.rows <= _MOST_GATED_ROWS
            if gates and (plan := _one_kernel(requests, specs, self.activation, kernels)):
                return SharedPlan(plan.for_input(first.x_dtype), gated=True)
            if plan := _one_kernel(requests, specs, None, kernels):
                return SharedPlan(plan.for_input(first.x_dtype))
        plans = tuple(r._replace(in_int8=self.in_int8).build(kernels) for r in requests)
        rotated_once = _rotated_once(requests, plans, kernels) if alike else None
        return SharedPlan(rotated_once or Separate(plans, first.transposed))


def _one_kernel(
    requests: list[MatmulRequest], specs: list[WeightSpec], activation: Activation | None,
    kernels: Kernels,
) -> Fused | None:  # fmt: skip
    """Unless a better backend takes the weights one at a time."""
    alone = tuple(spec.without_adapter() for spec in specs)
    bare, whole = WeightSpec.shared(alone, activation), WeightSpec.shared(specs, activation)
    if bare.each() != alone or len(specs) > MOST_SEGMENTS:
        return None
    name = dispatcher.preview(bare).backend
    best = min(NAMES.index(dispatcher.preview(spec).backend) for spec in alone)
    if name in LIBRARIES or NAMES.index(name) > best:
        return None
    choices = [whole] if whole.each() == tuple(specs) else []
    if not activation:  # the adapters' terms can be added afterwards
        choices.append(bare)
    for spec in choices:
        if dispatcher.preview(spec).backend == name and kernels(spec).backend == name:
            return fused_plan(requests, spec, kernels)
    return None


def _rotated_once(
    requests: list[MatmulRequest], plans: tuple[Plan, ...], kernels: Kernels
) -> Autotuned | None:
    """Where each weight alone would try rotated int8, they try it together."""
    tuned = [plan for plan in plans if isinstance(plan, Autotuned)]
    if len(tuned) < len(plans):
        return None
    tiles = []
    for tile in range(len(tuned[0].in_int8)):
        plan = _one_kernel(requests, [r.int8_spec(tile) for r in requests], None, kernels)
        if plan is None:
            return None
        tiles.append(plan)
    key = tuned[0].key._replace(others=tuple(r.format.out_features for r in requests[1:]))
    usual = Separate(tuple(plan.usual for plan in tuned), key.transposed)
    return Autotuned(key, usual, tuple(tiles))


def run_shared(launch: Launch, dtypes: ComputeDtypes, in_int8: bool) -> None:
    """`run_matmul` for a transposed launch of several segments, whose inputs are ready."""
    x, segments = launch.x, tuple(map(ready_segment, launch.segments))
    fields = tuple(
        request_fields(weight, None, adapter, True, dtypes, own.dtype, out.dtype, transposed=True)
        for out, weight, _, adapter, _, own in segments
        if own is not None
    )
    request = SharedRequest(x.device, row_bucket(x.numel() // x.shape[-1]), fields, in_int8)
    (dispatcher.plans.get(request) or plan_for(request)).plan.run(Launch(x, segments))
