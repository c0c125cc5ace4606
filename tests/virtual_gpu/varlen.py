"""CPU kernels for FlashAttention over sequences of several lengths, laid end to end.

As in the real kernels, the causal diagonal and the window end at a sequence's last key, and rows
beyond the offsets or the stated maximum lengths are not computed. Here they hold NaN.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tests.virtual_gpu.substitutes import UNTOUCHED, Attention, substitute


def _sequences(
    operands: tuple[Tensor, Tensor, Tensor], offsets: tuple[Tensor, Tensor], most: tuple[int, int],
    causal: bool, scale: float | None = None, window_size_left: int | None = None,
    window_size_right: int | None = None, **unused: Any,
) -> Iterator[tuple[slice, slice, Attention]]:  # fmt: skip
    q, k, v = operands
    spans = (
        [slice(start, min(end, start + limit)) for start, end in itertools.pairwise(each.tolist())]
        for each, limit in zip(offsets, most, strict=True)
    )
    for queries, keys in zip(*spans, strict=True):
        own, length = queries.stop - queries.start, keys.stop - keys.start
        age = torch.arange(length - own, length)[:, None] - torch.arange(length)
        bias = torch.zeros(age.shape)
        for distance, limit in (age, window_size_left), (-age, 0 if causal else window_size_right):
            if limit is not None and limit >= 0:
                bias[distance > limit] = -torch.inf
        query, key, value = map(_heads_first, (q[queries], k[keys], v[keys]))
        yield queries, keys, Attention(query, key, value, bias, 0, False, scale, (), flash=True)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


@substitute("_flash_attention_forward")
def _forward(
    q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any
) -> tuple[Tensor, ...]:
    offsets, most, (dropout, causal, _) = arguments[:2], arguments[2:4], arguments[4:]
    assert offsets[0] is not None and not dropout, "only varlen_attn's calls are imitated"
    y, sums = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
    for queries, _, attention in _sequences((q, k, v), offsets, most, causal, **options):
        part, part_sums = attention.forward()
        y[queries], sums[:, queries] = part[0].transpose(0, 1), part_sums[0]
    return y, sums, UNTOUCHED, UNTOUCHED, UNTOUCHED


@substitute("_flash_attention_backward")
def _backward(dy: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    operands, (y, sums), offsets, most = (
        arguments[:3],
        arguments[3:5],
        arguments[5:7],
        arguments[7:9],
    )
    gradients = tuple(torch.full_like(operand, torch.nan) for operand in operands)
    for queries, keys, attention in _sequences(operands, offsets, most, arguments[10], **options):
        saved = _heads_first(dy[queries]), _heads_first(y[queries]), sums[None, :, queries]
        parts = attention.backward(*saved)[:3]
        for gradient, rows, part in zip(gradients, (queries, keys, keys), parts, strict=True):
            gradient[rows] = part[0].transpose(0, 1)
    return gradients
