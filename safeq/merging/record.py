"""What a dense merge notes in its config, so that quantizing it again cannot erase it unseen."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from safeq.nn.sums import Sum
from safeq.weights import QuantizedWeight, grids
from safeq.weights.format import Kind

RECORD = "safeq_dense_merge"  # the config's key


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
            sums.append(total.rounded(rows, values, dtype))
        before, after = (
            grids.blocks_of(torch.cat(p), kind).to(dtype).float() for p in (sampled, sums)
        )
        if wanted := float((after - before).square().mean()) * base.shape.numel():
            self.found.append(wanted * grids.share_kept(before, after, kind))
            self.wanted.append(wanted)
            codes = grids.leading_codes(after, kind)
            self.marks.append((len(set(codes)), codes.hex(), kind))

    def entry(self) -> dict[str, Any] | None:
        """The value for `RECORD`. With None, the merged config must not have that key."""
        if not self.marks:
            return None
        _, codes, kind = max(self.marks)  # the most varied codes are the least likely by chance
        kept = math.fsum(self.found) / math.fsum(self.wanted)
        return {"base": kind, "kept_by_nearest": round(min(max(0.0, kept), 1), 2), "codes": codes}


def read_record(config: Any) -> tuple[str, float, bytes] | None:
    """The base's format, the share kept and the codes; None if there is no readable record."""
    entry: Any = getattr(config, RECORD, None)
    try:
        return entry["base"], float(entry["kept_by_nearest"]), bytes.fromhex(entry["codes"])
    except (KeyError, TypeError, ValueError):
        return None
