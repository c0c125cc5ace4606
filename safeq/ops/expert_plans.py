"""The plans for stacks of experts that no fused kernel takes, and their adapter's layout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from safeq.backends.adapter import Adapter
from safeq.backends.device import capturing
from safeq.backends.dispatch import Kernel, Kernels, dispatcher
from safeq.backends.launch import ALIGNMENT, Groups, Launch, Segment
from safeq.backends.specs import ceil_div
from safeq.backends.specs.moe import MoveSpec, Order, TransposeSpec
from safeq.backends.specs.weight import WeightSpec, expert_by_expert
from safeq.errors import BackendError
from safeq.ops.plans import Plan
from safeq.weights import QuantizedWeight, row_range

_DENSE_EXPERT_VALUES = 2**26  # that may be dequantized at once
_TILE_ROWS = 32  # for each expert: about as many as one tile takes, so that B is read once


def _refuse_capture(device: torch.device) -> None:
    """Before CUDA does: a capture that it refuses leaves its memory behind."""
    if capturing(device):
        raise BackendError("at this size the experts' routing passes through the host")


@dataclass(frozen=True, slots=True)
class ExpertByExpert:
    """An ordinary matmul for each expert that has rows. It waits for the device."""

    matmul_one: Callable[[Launch], None]

    def run(self, launch: Launch) -> None:
        _refuse_capture(launch.x.device)
        expert_by_expert(self.matmul_one, launch)

    def describe(self) -> str:
        return "one expert at a time"


@dataclass(frozen=True, slots=True)
class DequantizedExperts:
    """Some experts at a time are dequantized for torch's grouped matmul."""

    dequantize: Callable[[QuantizedWeight, torch.dtype], Tensor]
    experts_at_once: int
    dtype: torch.dtype
    transposed: bool
    waits: bool  # whether torch's grouped matmul reads the routing on the host here
    gather: Kernel
    scatter: Kernel
    project: Kernel | None
    term: Kernel | None  # it accumulates if there is a bias

    def run(self, launch: Launch) -> None:
        x, [segment], groups, _ = launch
        out, weight = segment.out, segment.weight
        assert groups is not None and groups.offsets is not None
        if self.waits:
            _refuse_capture(x.device)
        self._start(x, segment, groups)
        height, offsets = weight.format.out_features // groups.size, groups.offsets
        # Only the device knows how many of these rows are in use. torch asks for one to spare.
        rows = x.new_empty(len(out) + 1, x.shape[1], dtype=self.dtype)
        for first in range(0, groups.size, self.experts_at_once):
            stop = min(first + self.experts_at_once, groups.size)
            ends = offsets[first + 1 : stop + 1] - offsets[first]
            if self.waits and int(ends[-1]) == 0:
                continue
            self.gather.run(rows, x, groups, first, stop)
            dense = self.dequantize(row_range(weight, first * height, stop * height), self.dtype)
            dense = dense.view(stop - first, height, -1)
            products = F.grouped_mm(rows, dense if self.transposed else dense.mT, offs=ends)
            self.scatter.run(out, products, groups, first, stop)
            del dense, products

    def _start(self, x: Tensor, segment: Segment, groups: Groups) -> None:
        """Writes all but the base matmul."""
        out, bias, adapter, xa = segment.out, segment.bias, segment.adapter, segment.xa
        if bias is not None:
            places = groups.experts.clamp(-1, groups.size) + 1
            padded = F.pad(bias.detach().to(out.dtype), (0, 0, 1, 1))  # zeros, for no expert
            torch.index_select(padded, 0, places, out=out.data)
        if adapter and self.term:
            adapter = ready_factors(adapter)
            xa = self.project.run(x, adapter, groups) if self.project else xa
            assert xa is not None
            self.term.run(out, xa, adapter, groups)
        elif bias is None:
            out.data.zero_()

    def describe(self) -> str:
        return f"{self.experts_at_once} experts at a time are dequantized and torch multiplies"


def unfused_experts(
    spec: WeightSpec, x_dtype: torch.dtype, kernels: Kernels, *,
    dequantize: Callable[[QuantizedWeight, torch.dtype], Tensor],
    matmul_one: Callable[[Launch], None],
    project: Callable[[], Kernel | None],
    term: Callable[[bool], Kernel | None],
) -> Plan:  # fmt: skip
    """`project` and `term` give the adapter's kernels; the second is told whether to accumulate."""
    profile, dtype, groups = spec.profile, spec.dtypes.matmul, spec.groups
    assert spec.out_dtype is not None
    # torch's grouped matmul takes rows of whole multiples of 16 bytes.
    if groups and groups.sorted and not (spec.x_width % 8 or spec.out_width % 8):
        gather = kernels(MoveSpec("gather", profile, spec.x_width, x_dtype, dtype))
        if gather.backend != "torch":
            fitting = _DENSE_EXPERT_VALUES // (spec.x_width * spec.out_width)
            return DequantizedExperts(
                dequantize,
                experts_at_once=max(min(fitting, ceil_div(groups.size, 2)), 1),
                dtype=dtype,
                transposed=spec.transposed,
                waits=not (profile.grouped_matmul_on_device and dtype == torch.bfloat16),
                gather=gather,
                scatter=kernels(
                    MoveSpec("scatter", profile, spec.out_width, dtype, spec.out_dtype)
                ),
                project=project(),
                term=term(spec.bias_dtype is not None),
            )
    return ExpertByExpert(matmul_one)


# peft interleaves the experts in B, so a read of one expert's values fetches its neighbours' too


def reads_b_in_place(groups: Groups | None, transposed: bool) -> bool:
    """Copying all of B pays once it is read often. A GPU's L2 shares a fetch among neighbours."""
    if groups is None or transposed:
        return False
    has_kernels = dispatcher.profile(groups.experts.device).unsupported_gpu is None
    return len(groups.experts) <= groups.size * (_TILE_ROWS if has_kernels else 1)


def order_of(t: Tensor) -> Order:
    return tuple(sorted(range(t.ndim), key=t.stride, reverse=True))


def reordered(t: Tensor, order: Order = (0, 1, 2)) -> Tensor:
    """A stack of matrices with its axes in that order in memory, and aligned. It may be t."""
    if t.permute(order).is_contiguous() and not t.data_ptr() % ALIGNMENT:
        return t
    out = torch.empty_permuted(t.shape, order, dtype=t.dtype, device=t.device)
    own = order_of(t)
    if t.data_ptr() % ALIGNMENT or not t.permute(own).is_contiguous():
        return out.copy_(t.detach())
    spec = TransposeSpec(dispatcher.profile(t.device), tuple(t.shape), t.dtype, own, order)
    dispatcher.kernel(spec).run(out, t)
    return out


def ready_factors(adapter: Adapter) -> Adapter:
    """`ready_adapter` for experts. torch's own copy would not move whole sectors."""
    return adapter._replace(A=reordered(adapter.A), B=reordered(adapter.B))
