"""What a dense merge notes in its config, so that quantizing it again cannot erase it unseen."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from safeq.nn.sums import Sum
from safeq.weights import QuantizedWeight, grids
from safeq.weights.format import Kind

RECORD = "safeq_dense_merge"  # the config's key
_CODES = 64


@dataclass
class Record:
    """Gathered weight by weight, in any order."""

    found: list[float] = field(default_factory=list)
    wanted: list[float] = field(default_factory=list)
    marks: list[tuple[int, str, Kind]] = field(default_factory=list)

    @torch.no_grad()
    def add(self, total: Sum, dtype: torch.dtype) -> None:
        """Note `total.dense(dtype)`. Only quantized linear layers count."""
        base = total.base
        if not (isinstance(base, QuantizedWeight) and total.steps and total.experts == 1):
            return  # stock never quantizes experts
        kind = base.format.kind
        if kind == "custom" or base.shape.numel() < grids.BLOCKSIZE:
            return
        sampled, sums = [], []
        for rows, values in total.parts(sample=True):
            sampled.append(values.clone())
            total.add_to(rows, values)
            sums.append(values)
        before, after = (
            grids.blocks_of(torch.cat(p), kind).to(dtype).float() for p in (sampled, sums)
        )
        change = after - before
        moved = grids.nearest(after, kind)[1] - grids.nearest(before, kind)[1]
        weight = base.shape.numel() / change.numel()
        if wanted := weight * float(change.square().sum()):
            self.found.append(weight * float((moved * change).sum()))
            self.wanted.append(wanted)
            codes = leading_codes(after, kind)
            self.marks.append((len(set(codes)), codes.hex(), kind))

    def entry(self) -> dict[str, Any] | None:
        """The value for `RECORD`. With None, the merged config must not have that key."""
        if not self.marks:
            return None
        _, codes, kind = max(self.marks)  # the most varied codes are the least likely by chance
        kept = math.fsum(self.found) / math.fsum(self.wanted)
        return {"base": kind, "kept_by_nearest": round(min(max(0.0, kept), 1), 2), "codes": codes}


def leading_codes(values: Tensor, kind: Kind) -> bytes:
    """The codes that a weight's first values round to. They identify it under any name."""
    indices, _ = grids.nearest(grids.blocks_of(values, kind)[:1].float(), kind)
    return bytes(indices.flatten()[:_CODES].tolist())
