"""Plain torch: the reference for every kernel, the last fallback and the CPU path."""

import torch

from safeq.weights import QuantizedWeight
from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT
from safeq.weights.layouts import untile


def decode(weight: QuantizedWeight) -> torch.Tensor:
    form, tables, scales = weight.format, weight.tables, weight.scales
    n, k = form.out_features, form.in_features
    if tables is None:
        return untile(weight.data, form.layout, n, k) * scales[:, None] * (1 / 127)
    if form.nested_blocksize:
        outer = tables[SCALE_SCALES_AT:].repeat_interleave(form.nested_blocksize)[: len(scales)]
        scales = tables[SCALE_CODEBOOK_AT:][scales.int()] * outer + tables[SCALE_OFFSET_AT]
    codes = torch.stack([weight.data >> 4, weight.data & 15], 1).flatten()[: n * k]
    return (tables[codes.int()] * scales.repeat_interleave(form.blocksize)[: n * k]).view(n, k)
