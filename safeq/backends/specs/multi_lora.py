"""The multi-LoRA kernel: each sequence of a batch gets the term of its own adapter."""

import functools
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from safeq.backends import oracle
from safeq.backends.adapter import Adapter
from safeq.backends.device import DeviceProfile, capturing, stream_of, tracer
from safeq.backends.oracle import Samples
from safeq.backends.specs import DEFINITIONS, Definition, shorten


class MultiLoraSpec(NamedTuple):
    profile: DeviceProfile
    width: int
    dtype: torch.dtype  # of the output
    compute_dtype: torch.dtype  # the narrowest that the matmuls may be in
    rows: int = 0
    kernel: Literal["multi_lora"] = "multi_lora"

    @property
    def dtypes(self) -> tuple[torch.dtype]:
        return (self.dtype,)

    def miniature(self) -> "MultiLoraSpec":
        return self._replace(rows=19, width=shorten(self.width))


# Samples and references


def _sample(spec: MultiLoraSpec, samples: Samples, k: int = 75) -> tuple[Any, ...]:
    adapters = [
        Adapter(samples.floats(r, k), samples.floats(spec.width, r, most=0.02), oracle.SCALING / r)
        for r in (3, 16, 1)
    ]
    out = samples.floats(spec.rows, 3, spec.width, dtype=spec.dtype, most=0.1)
    x = samples.floats(spec.rows, 3, k, dtype=spec.dtype)
    return out, x, adapters, [(row + 2) % 4 - 1 for row in range(spec.rows)]


def _exact(
    spec: MultiLoraSpec, out: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]
) -> Tensor:
    """Adds to out[i] the term of `adapters[owners[i]]` for x[i], or nothing at -1."""
    result = out.to(torch.float64, copy=True)
    for index, owner in enumerate(owners):
        if owner >= 0:
            A, B = adapters[owner].A.double(), adapters[owner].B.double()
            result[index] += adapters[owner].scaling * x[index].double() @ A.T @ B.T
    return result


# In plain torch


def _shares(
    owners: tuple[int, ...], ranks: tuple[int, ...], scalings: tuple[float, ...],
    device: torch.device, stream: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Which of the joined ranks are foreign to each sequence, and each rank's scaling.

    They are filled in on the device, since a copy from the host would wait for it.
    """
    foreign = torch.ones(len(owners), 1, sum(ranks), dtype=torch.bool, device=device)
    factors = torch.empty(sum(ranks), dtype=torch.float32, device=device)
    starts, first = [0, *accumulate(ranks)], 0
    for index, scaling in enumerate(scalings):
        factors[starts[index] : starts[index + 1]].fill_(scaling)
    for owner, run in groupby(owners):
        stop = first + len(list(run))
        if owner >= 0:
            foreign[first:stop, :, starts[owner] : starts[owner + 1]].fill_(False)
        first = stop
    return foreign, factors


# A model's layers all ask for the same few. Later calls may save them for a backward pass.
_kept_shares = functools.lru_cache(maxsize=64)(torch.inference_mode(False)(_shares))


def multi_lora_terms(
    x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Each sequence's term, [sequences, rows, outputs], from two matmuls in that dtype.

    The adapters are joined, and the ranks of others are zeroed in x A^T. It is differentiable.
    """
    ranks, scalings = tuple(len(a.A) for a in adapters), tuple(a.scaling for a in adapters)
    layout = tuple(owners), ranks, scalings, x.device
    # A CUDA graph would outlive a kept tensor, and modes and transforms make their own kinds.
    if tracer() or capturing(x.device):
        foreign, factors = _shares(*layout)
    else:
        foreign, factors = _kept_shares(*layout, stream_of(x.device)())
    A = torch.cat([adapter.A for adapter in adapters]).to(dtype)
    B = (torch.cat([adapter.B for adapter in adapters], dim=1) * factors).to(dtype)
    xa = linear(x.to(dtype), A).view(len(owners), x.shape[1:-1].numel(), len(A))
    # 0 * NaN would spoil every sequence. So a broken B is cleared, and spoils its own ranks of xa.
    spoiled = B.detach().mul(0).sum(0)
    return linear((xa + spoiled).masked_fill(foreign, 0), B.nan_to_num(0, 0, 0))


def _multi_lora(
    spec: MultiLoraSpec, out: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]
) -> None:
    out.data.add_(multi_lora_terms(x, adapters, owners, spec.compute_dtype).view(out.shape))


DEFINITIONS["multi_lora"] = Definition(_sample, _exact, _multi_lora)
