"""The ways to multiply by a stack of experts where no fused kernel takes it. See plans.py."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from safeq.adapter import Adapter
from safeq.backends.alignment import ready
from safeq.backends.decoding import row_range
from safeq.backends.dispatch import Kernel
from safeq.backends.interface import Expand, Move, Multiply, Project
from safeq.backends.profile import capturing
from safeq.backends.torch_ops import expert_by_expert
from safeq.errors import BackendError
from safeq.groups import Groups
from safeq.weights import QuantizedWeight


def _refuse_capture(device: torch.device) -> None:
    """Before CUDA does: a capture that it refuses leaves its memory behind."""
    if capturing(device):
        raise BackendError("at this size the experts' routing passes through the host")


@dataclass(frozen=True, slots=True)
class ExpertByExpert:
    """An ordinary product for each expert that has rows. It waits for the device."""

    multiply_one: Multiply

    def run(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        assert groups is not None
        _refuse_capture(x.device)
        expert_by_expert(self.multiply_one, out, x, weight, bias, adapter, xa, groups)

    def describe(self) -> str:
        return "one expert at a time"


@dataclass(frozen=True, slots=True)
class DequantizedExperts:
    """Some experts at a time are dequantized for torch's grouped product."""

    decode: Callable[[QuantizedWeight, torch.dtype], Tensor]
    experts_at_once: int
    dtype: torch.dtype
    transposed: bool
    waits: bool  # whether torch's grouped product reads the routing on the host here
    gather: Kernel[Move]
    scatter: Kernel[Move]
    project: Kernel[Project] | None
    term: Kernel[Expand] | None  # it accumulates if there is a bias

    def run(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        assert groups is not None and groups.offsets is not None
        if self.waits:
            _refuse_capture(x.device)
        self._start(out, x, bias, adapter, xa, groups)
        height, offsets = weight.format.out_features // groups.size, groups.offsets
        # Only the device knows how many of these rows are in use. torch asks for one to spare.
        rows = x.new_empty(len(out) + 1, x.shape[1], dtype=self.dtype)
        for first in range(0, groups.size, self.experts_at_once):
            stop = min(first + self.experts_at_once, groups.size)
            ends = offsets[first + 1 : stop + 1] - offsets[first]
            if self.waits and int(ends[-1]) == 0:
                continue
            self.gather.launch(rows, x, groups, first, stop)
            dense = self.decode(row_range(weight, first * height, stop * height), self.dtype)
            dense = dense.view(stop - first, height, -1)
            products = F.grouped_mm(rows, dense if self.transposed else dense.mT, offs=ends)
            self.scatter.launch(out, products, groups, first, stop)
            del dense, products

    def _start(
        self, out: Tensor, x: Tensor, bias: Tensor | None, adapter: Adapter | None,
        xa: Tensor | None, groups: Groups,
    ) -> None:  # fmt: skip
        """Writes all but the base product."""
        if bias is not None:
            places = groups.experts.clamp(-1, groups.size) + 1
            padded = F.pad(bias.detach().to(out.dtype), (0, 0, 1, 1))  # zeros, for no expert
            torch.index_select(padded, 0, places, out=out.data)
        if adapter and self.term:
            adapter = adapter._replace(B=ready(adapter.B))
            xa = self.project.launch(x, adapter, groups) if self.project else xa
            assert xa is not None
            self.term.launch(out, xa, adapter, groups)
        elif bias is None:
            out.data.zero_()

    def describe(self) -> str:
        return f"dequantize {self.experts_at_once} experts at a time + torch's grouped product"
