"""Operands as kernels take them: contiguous and aligned. Views into flat buffers may not be."""

import torch
from torch import Tensor

from safeq.weights import QuantizedWeight

ALIGNMENT = 16  # bytes


def ready(t: Tensor) -> Tensor:
    if t.is_contiguous() and not t.data_ptr() % ALIGNMENT:
        return t
    return t.detach().clone(memory_format=torch.contiguous_format)


def ready_weight(weight: QuantizedWeight) -> QuantizedWeight:
    if not (weight.data.data_ptr() | weight.scales.data_ptr()) % ALIGNMENT:
        return weight
    data, scales = ready(weight.data), ready(weight.scales)
    return QuantizedWeight.trusted(weight.format, data, scales, weight.tables)
