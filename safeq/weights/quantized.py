"""The validated view of a weight: the only form in which kernels meet one."""

from dataclasses import dataclass

import torch

from safeq.weights.format import Format


@dataclass(frozen=True, eq=False, slots=True)
class QuantizedWeight:
    """A validated, immutable view of a bitsandbytes weight.

    The tensors are contiguous, need no gradient and lie on one device. `data` and `scales` share
    memory with their source wherever it was already in this form.
    """

    format: Format
    data: torch.Tensor  # flat: uint8 with two weights a byte, or int8 in `format.layout`
    scales: torch.Tensor  # flat: float32 a block (a row for int8), or uint8 indices if nested
    # 4-bit only, float32 and owned by this view: the 16 code values, then if nested the 256 scale
    # values, the scales' offset and the second-level scales.
    tables: torch.Tensor | None = None
