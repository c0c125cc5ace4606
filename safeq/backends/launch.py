"""A launch: all the operands of one matmul, in the one form that they have down to its kernel.

A kernel takes only tensors that are contiguous and start on a multiple of 16 bytes. Activations may
have any number of leading axes.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.weights import QuantizedWeight

ALIGNMENT = 16  # bytes

MOST_SEGMENTS = 3  # of a kernel; csrc/api.h has the same number

Activation = Literal["silu", "gelu_tanh"]
# What is applied to a matmul's sums: the DoRA scale of the segment's adapter, before the bias, or a
# gated activation, which rounds as separate operations would.
Epilogue = Literal["dora_scale"] | Activation


class Groups(NamedTuple):
    """A row is one of a token's choices. Rows stay in that order; kernels find them by `order`.

    An input with fewer rows than `experts` has one for each token, which feeds all of its choices.
    A row whose expert is outside [0, size) becomes zeros. The tensors are int32, on the device.
    """

    size: int  # the number of experts
    experts: Tensor  # [rows]
    # None for a few rows, which are taken one by one. Otherwise expert e has the rows
    # order[offsets[e] : offsets[e + 1]], and those of no expert follow.
    order: Tensor | None = None  # [rows]
    offsets: Tensor | None = None  # [size + 1]

    def sorted(self) -> "Groups":
        """With `order` and `offsets`. Nothing synchronizes."""
        if self.order is not None:
            return self
        experts, order = self.experts.where(self.experts >= 0, self.size).sort(stable=True)
        firsts = torch.arange(self.size + 1, dtype=torch.int32, device=experts.device)
        offsets = torch.searchsorted(experts, firsts, out_int32=True)
        return Groups(self.size, self.experts, order.int(), offsets)

    def members(self) -> Iterator[tuple[int, Tensor]]:
        """Each expert that has rows, with those rows. This waits for the device."""
        groups = self.sorted()
        assert groups.order is not None and groups.offsets is not None
        order = groups.order.long()
        for expert, (start, stop) in enumerate(pairwise(groups.offsets.tolist())):
            if stop > start:
                yield expert, order[start:stop]

    def take(self, t: Tensor, rows: Tensor) -> Tensor:
        """What feeds those rows, from a matrix with a row for each row or for each token."""
        fan_out = len(self.experts) // len(t)
        return t.index_select(0, rows if fan_out == 1 else rows // fan_out)


class Segment(NamedTuple):
    """One weight of a launch: out = x W^T + xa B^T + bias, or transposed, x W + xa A + bias."""

    out: Tensor
    weight: QuantizedWeight
    bias: Tensor | None = None
    adapter: Adapter | None = None
    # Float32 [rows, rank]: scaling * x A^T, or transposed, scaling * x B. None if still to compute.
    xa: Tensor | None = None
    x: Tensor | None = None  # its own input, in a transposed launch of several


class Launch(NamedTuple):
    """The weights that multiply one input.

    Transposed, each of several segments has an input of its own, and all have one `out`, for their
    sum. With an activation two segments have one `out`, for activation(first) * second.

    With `groups`, a weight is a stack of experts, one below the other, and A, B and the bias have
    the expert as a first axis. Unless the matmul is transposed, such a B may have any strides.
    """

    x: Tensor
    segments: tuple[Segment, ...]
    groups: Groups | None = None
    epilogue: Epilogue | None = None

    def with_segment(self, **changes: Any) -> "Launch":
        """A launch of one weight, with those fields of its segment changed."""
        [segment] = self.segments
        return Launch(self.x, (segment._replace(**changes),), self.groups, self.epilogue)

    def each(self) -> list["Launch"]:
        """A launch for each segment, without the epilogue. They may still share their `out`."""
        return [Launch(self.x if s.x is None else s.x, (s,), self.groups) for s in self.segments]


def ready(t: Tensor) -> Tensor:
    if t.is_contiguous() and not t.data_ptr() % ALIGNMENT:
        return t
    return t.detach().clone(memory_format=torch.contiguous_format)


def ready_weight(weight: QuantizedWeight) -> QuantizedWeight:
    if not (weight.data.data_ptr() | weight.scales.data_ptr()) % ALIGNMENT:
        return weight
    data, scales = ready(weight.data), ready(weight.scales)
    return QuantizedWeight.trusted(weight.format, data, scales, weight.tables)


def ready_adapter(adapter: Adapter) -> Adapter:
    A, B = ready(adapter.A), ready(adapter.B)
    return adapter if A is adapter.A and B is adapter.B else adapter._replace(A=A, B=B)
