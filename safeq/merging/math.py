"""The arithmetic of a merge. It needs no model, so merging in memory and from disk share it.

All of it works on a few rows at a time, which it holds in float32. Its sums are taken in float64:
their order depends on the device and the number of threads, which must not show in the result.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from safeq import ops
from safeq.nn.merged import Merged
from safeq.weights import QuantizedWeight, quantize, row_range, slices
from safeq.weights.format import Kind
from safeq.weights.rounding import (
    HALVES,
    chunk_values,
    is_spread_evenly,
    requantize,
    require_finite_sum,
    round_stochastically,
    row_chunks,
)

_SAMPLES, _SAMPLE_VALUES = 4, 1 << 13
_NOISY_SAMPLE = 1 << 20  # values of a quantized result, over which its rounding evens out


@dataclass(frozen=True)
class Sum:
    """A weight, as it is stored, and the adapters that are to be added to it."""

    base: QuantizedWeight | Tensor  # a stack of floats may have its three dimensions
    terms: tuple[Merged, ...] = ()  # with their factors as peft holds them
    experts: int = 1  # matrices that lie one below the other
    transposed: bool = False  # each is [inputs, outputs], as an embedding or a dense Conv1D is

    @property
    def device(self) -> torch.device:
        return self.base.data.device

    def plus(self, *terms: Merged) -> "Sum":
        return replace(self, terms=(*self.terms, *terms))

    @torch.no_grad()
    def dora(self, term: Merged, magnitude: Tensor) -> Merged:
        """`term` with DoRA's scale: the magnitude over the norm of this sum and the term."""
        total = self.plus(term)
        squares = []
        for rows, values in self.parts():
            total.add_to(rows, values)
            squares.append(_wide(values).square_().sum(0 if self.transposed else 1))
        norms = (torch.stack(squares).sum(0) if self.transposed else torch.cat(squares)).sqrt()
        return term._replace(dora_scale=(magnitude.to(norms) / norms).float())

    @torch.no_grad()
    def chunks(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """The sum's rows in order, rounded to `dtype`. `ValueError` unless they are finite."""
        for rows, values in self.parts():
            yield rows, self.rounded(rows, values, dtype)

    def rounded(self, rows: slice, values: Tensor, dtype: torch.dtype) -> Tensor:
        """One of `parts` with the terms, stochastically rounded to `dtype`. Overwrites them."""
        form = self.base.format if isinstance(self.base, QuantizedWeight) else None
        stochastic = bool(self.terms) and dtype in HALVES and not (form and is_spread_evenly(form))
        before = values.clone() if stochastic and self.base.data.dtype != dtype else None
        self.add_to(rows, values)
        if before is not None:
            # Training saw dequantized values as `dtype` holds them. Starting from those, the noise
            # shrinks with the adapter. And a value that no term has changed gets the nearest.
            held = before.to(dtype).float()
            starts_there = held.isfinite() if form else values == before
            values = torch.where(starts_there, values + (held - before), values)
        require_finite_sum(values, dtype)
        if not stochastic:
            return values.to(dtype)
        expert, first = divmod(rows.start, self.base.shape[:-1].numel() // self.experts)
        return round_stochastically(values, dtype, first, self._seeds[expert])

    @cached_property
    def _seeds(self) -> list[int]:
        """For each expert, the sum of its factors' bits.

        Successive merges thus draw apart, while a tied head, whose factors are the embedding's
        transposed, draws as the embedding does.
        """
        sums = [
            sum(
                factor.float().view(torch.int32).sum().to(self.device)
                for term in terms_of_expert(self.terms, expert, self.experts)
                for factor in (term.A, term.B, term.change)
                if factor is not None
            )
            for expert in range(self.experts)
        ]
        return torch.stack(sums).tolist()  # type: ignore[arg-type]

    def dense(self, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """The sum in the shape of `base`, rounded once, or in `out`, which may be a stack."""
        result = (
            torch.empty(self.base.shape, dtype=dtype, device=self.device) if out is None else out
        )
        matrices = result if result.shape[:-2] == (self.experts,) else result.flatten(0, -2)[None]
        for rows, values in self.chunks(dtype):
            matrix, first = divmod(rows.start, matrices.shape[1])
            matrices[matrix, first : first + len(values)] = values
        return result

    def quantized(self) -> QuantizedWeight:
        """The sum in the format of `base`, by stochastic rounding. `ValueError` unless finite."""
        assert isinstance(self.base, QuantizedWeight)
        return requantize(self.base, self.add_to) if self.terms else self.base

    def add_to(self, rows: slice, values: Tensor) -> None:
        """Apply the terms in place to `values`, which are those rows of the base."""
        height = self.base.shape[:-1].numel() // self.experts
        for expert in range(rows.start // height, -(-rows.stop // height)):
            first = expert * height
            start, stop = max(rows.start, first), min(rows.stop, first + height)
            part = values[start - rows.start : stop - rows.start]
            own = slice(start - first, stop - first)
            for term in terms_of_expert(self.terms, expert, self.experts):
                if term.change is not None:
                    part.add_(term.change[own].to(part))
                    continue
                left, right = (term.A.T, term.B.T) if self.transposed else (term.B, term.A)
                wide = _wide(part)  # the in-place product is exempt from autocast
                part.copy_(wide.addmm_(left[own].to(wide), right.to(wide), alpha=term.scaling))
                if (scale := term.dora_scale) is not None:
                    part.mul_((scale if self.transposed else scale[own, None]).to(part))

    def parts(self, sample: bool = False, every: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Copies of the base's rows: one part in `every`, or a small `sample` spread evenly."""
        blocksize = self.base.format.blocksize if isinstance(self.base, QuantizedWeight) else 0
        height, columns = self.base.shape[:-1].numel() // self.experts, self.base.shape[-1]
        values = _SAMPLE_VALUES if sample else chunk_values(self.device)
        own = row_chunks(height, columns, blocksize or 1, values)
        # Each expert is cut alike, so that alone it gives the bits that it has in its stack.
        firsts = range(0, self.experts * height, height)
        chunks = [slice(first + rows.start, first + rows.stop) for first in firsts for rows in own]
        base = _row_major(self.base)
        for rows in chunks[:: -(-len(chunks) // _SAMPLES) if sample else every]:
            yield rows, floats_of(base, rows)


def terms_of_expert(terms: tuple[Merged, ...], expert: int, experts: int) -> tuple[Merged, ...]:
    """peft makes the expert the slowest index of A's rows, and the fastest of B's columns."""
    return tuple(
        term._replace(A=term.A.unflatten(0, (experts, -1))[expert], B=term.B[:, expert::experts])
        for term in terms
    )


def floats_of(weight: QuantizedWeight | Tensor, rows: slice) -> Tensor:
    """A float32 copy of some rows. Those of a quantized weight must begin a block."""
    if isinstance(weight, QuantizedWeight):
        return ops.dequantize(row_range(weight, rows.start, rows.stop), torch.float32)
    part = weight.detach().flatten(0, -2)[rows]
    return part.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _row_major(weight: QuantizedWeight | Tensor) -> QuantizedWeight | Tensor:
    tiled = isinstance(weight, QuantizedWeight) and weight.format.layout != "row"
    return next(slices(weight, weight.shape.numel())) if tiled else weight  # type: ignore[arg-type]


def _wide(values: Tensor) -> Tensor:
    """Apple's and some of Intel's GPUs have no float64."""
    return values.double() if values.is_cpu or values.is_cuda else values


@dataclass
class Tally:
    """How much of the adapters survives a merge. It is gathered weight by weight, in any order."""

    # What the merged weights hold.
    found: float = 0.0  # their change times the exact one
    wanted: float = 0.0  # the exact change, squared
    stray: float = 0.0  # their difference, squared, over each weight's number of columns
    # What they would hold if they were quantized again to the nearest codes, for each weight.
    requantized: list[tuple[float, float]] = field(default_factory=list)  # found, and wanted
    marks: list[tuple[int, str, Kind]] = field(default_factory=list)

    def include(self, other: "Tally") -> None:
        for name, value in vars(other).items():  # sums, and lists
            setattr(self, name, getattr(self, name) + value)

    @torch.no_grad()
    def add(self, total: Sum, result: QuantizedWeight | torch.dtype) -> None:
        """Count one weight, from some of its rows. For a dense result, a few are enough."""
        dense = isinstance(result, torch.dtype)
        sums = torch.zeros(3, dtype=torch.float64, device=total.device)
        count, every = 0, max(total.base.shape.numel() // _NOISY_SAMPLE, 1)
        for rows, before in total.parts(dense, every) if total.terms else ():
            exact = before.clone()
            total.add_to(rows, exact)
            change = exact.sub_(before)
            if isinstance(result, torch.dtype):
                moved = total.rounded(rows, before.clone(), result).float() - before.to(result)
            else:
                moved = floats_of(result, rows) - before
            products = moved * change, change.square(), (moved - change).square_()
            sums += torch.stack([product.sum() for product in products])
            count += change.numel()
        found, wanted, stray = (sums * total.base.shape.numel() / max(count, 1)).tolist()
        self.found += found
        self.wanted += wanted
        self.stray += stray / total.base.shape[-1]

    @property
    def share(self) -> float | None:
        """The weights' change along the exact one. None if the adapters change no weight."""
        return self.found / self.wanted if self.wanted else None

    @property
    def noise(self) -> float | None:
        """What the rounding error does to an input, over the most that the adapters could do.

        An adapter acts on a few directions, while the error is spread evenly over all of them.
        """
        return math.sqrt(self.stray / self.wanted) if self.wanted else None

    @torch.no_grad()
    def add_requantized(self, total: Sum, dtype: torch.dtype) -> None:
        """Count `total.dense(dtype)` for the `record`. Only quantized linear layers count."""
        base = total.base
        if not (isinstance(base, QuantizedWeight) and total.terms and total.experts == 1):
            return  # stock never quantizes experts
        kind = base.format.kind
        if base.format.scheme.quantize is None or base.shape.numel() < quantize.BLOCKSIZE:
            return
        sampled, sums = [], []
        for rows, values in total.parts(sample=True):
            sampled.append(values.clone())
            sums.append(total.rounded(rows, values, dtype))
        before, after = (
            quantize.blocks_of(torch.cat(p), kind).to(dtype).float() for p in (sampled, sums)
        )
        if wanted := float((after - before).square().mean()) * base.shape.numel():
            self.requantized.append((wanted * quantize.share_kept(before, after, kind), wanted))
            codes = quantize.leading_codes(after, kind)
            self.marks.append((len(set(codes)), codes.hex(), kind))

    def record(self) -> dict[str, Any] | None:
        """What a dense merge notes in its config, so that quantizing cannot erase it unseen."""
        if not self.marks:
            return None
        _, codes, kind = max(self.marks)  # the most varied codes are the least likely by chance
        found, wanted = map(math.fsum, zip(*self.requantized, strict=True))
        kept = round(min(max(0.0, found / wanted), 1), 2)
        return {"base": kind, "kept_by_nearest": kept, "codes": codes}
