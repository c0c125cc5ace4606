"""DoRA's and mixed batches' kernels in plain torch. None of them waits for the device."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from safeq.adapter import Adapter
from safeq.backends import decoding
from safeq.backends.profile import capturing, stream_of
from safeq.backends.specs import RowsSpec, WeightSpec
from safeq.private import torch as private
from safeq.weights import QuantizedWeight


def norms(
    spec: WeightSpec, weight: QuantizedWeight, adapter: Adapter,
    decode: Callable[[QuantizedWeight, torch.dtype], Tensor] = decoding.decode,
) -> Tensor:  # fmt: skip
    """A slice of the weight at a time."""
    A, B = adapter.A.float(), adapter.B.float()
    out, start = A.new_empty(len(B)), 0
    chunk = decoding.CPU_CHUNK if spec.profile.is_cpu else decoding.GPU_CHUNK
    for part in decoding.slices(weight, chunk):
        rows = slice(start, start := start + part.format.out_features)
        sums = decode(part, spec.math.decoded).float().addmm_(B[rows], A, alpha=adapter.scaling)
        torch.linalg.vector_norm(sums, dim=1, out=out[rows])
    return out


def scale(spec: RowsSpec, out: Tensor, z: Tensor, gains: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mul(z, gains, out=out.data)
    else:
        torch.addcmul(bias, z, gains, out=out.data)


def scale_back(spec: RowsSpec, dy: Tensor, z: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    # In float16 the products could overflow under a loss scale.
    sums = z.to(torch.float32, copy=True).mul_(dy).view(-1, spec.width).sum(0)
    return torch.mul(dy, gains, out=torch.empty_like(z)), sums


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


def mixed_terms(
    x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Each sequence's term, [sequences, rows, outputs], from two products in that dtype.

    The adapters are joined, and the ranks of others are zeroed in x A^T. It is differentiable.
    """
    ranks, scalings = tuple(len(a.A) for a in adapters), tuple(a.scaling for a in adapters)
    layout = tuple(owners), ranks, scalings, x.device
    # A CUDA graph would outlive a kept tensor, and modes and transforms make their own kinds.
    traced = torch.compiler.is_compiling() or private.jit_tracing() or capturing(x.device)
    if traced or private.dispatch_modes() or private.transforms_active():
        foreign, factors = _shares(*layout)
    else:
        foreign, factors = _kept_shares(*layout, stream_of(x.device)())
    A = torch.cat([adapter.A for adapter in adapters]).to(dtype)
    B = (torch.cat([adapter.B for adapter in adapters], dim=1) * factors).to(dtype)
    xa = linear(x.to(dtype), A).view(len(owners), x.shape[1:-1].numel(), len(A))
    # 0 * NaN would spoil every sequence. So a broken B is cleared, and spoils its own ranks of xa.
    spoiled = B.detach().mul(0).sum(0)
    return linear((xa + spoiled).masked_fill(foreign, 0), B.nan_to_num(0, 0, 0))


def mix(
    spec: RowsSpec, out: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]
) -> None:
    out.data.add_(mixed_terms(x, adapters, owners, spec.other_dtype).view(out.shape))


KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel for kernel in (norms, scale, scale_back, mix)
}
