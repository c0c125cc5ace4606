"""The arithmetic of a merge. It needs no model, so merging in memory and from disk share it.

All of it works on a few rows at a time, which it holds in float32. Its sums are taken in float64:
their order depends on the device and the number of threads, which must not show in the result.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from safeq import ops
from safeq.backends.decoding import row_range, slices
from safeq.nn.terms import Merged
from safeq.weights import QuantizedWeight
from safeq.weights.rounding import chunk_values, requantize, require_finite_sum, row_chunks

_SAMPLES, _SAMPLE_VALUES = 4, 1 << 13
_NOISY_SAMPLE = 1 << 20  # values of a quantized result, over which its rounding evens out


@dataclass(frozen=True)
class Sum:
    """A weight, as it is stored, and the adapters that are to be added to it."""

    base: QuantizedWeight | Tensor  # a stack of floats may have its three dimensions
    steps: tuple[Merged, ...] = ()  # with their factors as peft holds them
    experts: int = 1  # matrices that lie one below the other
    transposed: bool = False  # each is [inputs, outputs], as an embedding or a dense Conv1D is

    @property
    def device(self) -> torch.device:
        return self.base.data.device

    def plus(self, *steps: Merged) -> "Sum":
        return replace(self, steps=(*self.steps, *steps))

    @torch.no_grad()
    def dora(self, step: Merged, magnitude: Tensor) -> Merged:
        """`step` with DoRA's gain: the magnitude over the norm of this sum and the step."""
        total = self.plus(step)
        squares = []
        for rows, values in self.parts():
            total.add_to(rows, values)
            squares.append(_wide(values).square_().sum(0 if self.transposed else 1))
        norms = (torch.stack(squares).sum(0) if self.transposed else torch.cat(squares)).sqrt()
        return step._replace(gain=(magnitude.to(norms) / norms).float())

    @torch.no_grad()
    def chunks(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """The sum's rows in order, still in float32. `ValueError` unless finite in `dtype`."""
        for rows, values in self.parts():
            self.add_to(rows, values)
            require_finite_sum(values, dtype)
            yield rows, values

    def dense(self, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """The sum in the shape of `base`, rounded once, in `out` if that is given."""
        result = (
            torch.empty(self.base.shape, dtype=dtype, device=self.device) if out is None else out
        )
        for rows, values in self.chunks(dtype):
            result.flatten(0, -2)[rows] = values
        return result

    def quantized(self) -> QuantizedWeight:
        """The sum in the format of `base`, right on average. `ValueError` if it is not finite."""
        assert isinstance(self.base, QuantizedWeight)
        return requantize(self.base, self.add_to) if self.steps else self.base

    def add_to(self, rows: slice, values: Tensor) -> None:
        """Apply the steps in place to `values`, which are those rows of the base."""
        height = self.base.shape[:-1].numel() // self.experts
        for expert in range(rows.start // height, -(-rows.stop // height)):
            first = expert * height
            start, stop = max(rows.start, first), min(rows.stop, first + height)
            part = values[start - rows.start : stop - rows.start]
            own = slice(start - first, stop - first)
            for step in steps_of_expert(self.steps, expert, self.experts):
                left, right = (step.A.T, step.B.T) if self.transposed else (step.B, step.A)
                wide = _wide(part)  # the in-place product is exempt from autocast
                part.copy_(wide.addmm_(left[own].to(wide), right.to(wide), alpha=step.scaling))
                if step.gain is not None:
                    part.mul_((step.gain if self.transposed else step.gain[own, None]).to(part))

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


def steps_of_expert(steps: tuple[Merged, ...], expert: int, experts: int) -> tuple[Merged, ...]:
    """peft makes the expert the slowest index of A's rows, and the fastest of B's columns."""
    return tuple(
        step._replace(A=step.A.unflatten(0, (experts, -1))[expert], B=step.B[:, expert::experts])
        for step in steps
    )


def floats_of(weight: QuantizedWeight | Tensor, rows: slice) -> Tensor:
    """A float32 copy of some rows. Those of a quantized weight must begin a block."""
    if isinstance(weight, QuantizedWeight):
        return ops.decode(row_range(weight, rows.start, rows.stop), torch.float32)
    part = weight.detach().flatten(0, -2)[rows]
    return part.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _row_major(weight: QuantizedWeight | Tensor) -> QuantizedWeight | Tensor:
    tiled = isinstance(weight, QuantizedWeight) and weight.format.layout != "row"
    return next(slices(weight, weight.shape.numel())) if tiled else weight  # type: ignore[arg-type]


def _wide(values: Tensor) -> Tensor:
    """Apple's and some of Intel's GPUs have no float64."""
    return values.double() if values.is_cpu or values.is_cuda else values


@dataclass
class Kept:
    """The share of the adapters that merged weights hold: their change along the exact one."""

    found: float = 0.0
    wanted: float = 0.0

    @torch.no_grad()
    def add(self, total: Sum, result: QuantizedWeight | torch.dtype) -> None:
        """Count one weight, from some of its rows. For a dense result, a few are enough."""
        dense = isinstance(result, torch.dtype)
        found = wanted = torch.zeros((), dtype=torch.float64, device=total.device)
        count, every = 0, max(total.base.shape.numel() // _NOISY_SAMPLE, 1)
        for rows, before in total.parts(dense, every) if total.steps else ():
            exact = before.clone()
            total.add_to(rows, exact)
            stored = (
                exact.to(result) if isinstance(result, torch.dtype) else floats_of(result, rows)
            )
            moved, change = (stored - before).flatten(), (exact - before).flatten()
            found = found + moved.mul_(change).sum()
            wanted = wanted + change.square_().sum()
            count += len(change)
        weight = total.base.shape.numel() / max(count, 1)
        self.found += weight * float(found)
        self.wanted += weight * float(wanted)

    @property
    def share(self) -> float | None:
        """None if the adapters change no weight."""
        return self.found / self.wanted if self.wanted else None
