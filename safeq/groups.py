"""Row groups: which expert of a stack each row of a product goes to."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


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
