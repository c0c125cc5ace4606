"""What a kernel is tested against: made-up operands, and the arithmetic that references share.

References compute naively and in float64, which no precision flag of torch's can blur.
"""

from typing import Any

import torch
from torch import Tensor

from safeq.backends.adapter import Adapter
from safeq.backends.dropout import Mask, MaskKind
from safeq.backends.launch import Groups
from safeq.backends.specs import DEFINITIONS, Grouping, Spec, ceil_div
from safeq.weights import Format, QuantizedWeight
from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT
from safeq.weights.schemes import padded_shape, untile

SCALING = 2.75
_DROPOUT = 0.25
CHOICES = 3  # experts that a token goes to, where the rows divide so


class Samples:
    """Gives the same values on every device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    def floats(
        self, *shape: int, dtype: torch.dtype | None = torch.float32, most: float = 1
    ) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(-most, most, generator=self.generator).to(self.device, dtype)

    def integers(self, count: int, dtype: torch.dtype, *bounds: int) -> Tensor:
        values = torch.empty(count, dtype=dtype, device="cpu")
        return values.random_(*bounds, generator=self.generator).to(self.device)

    def weight(self, form: Format) -> QuantizedWeight:
        n, k = form.out_features, form.in_features
        if form.bits == 8:
            height, width = padded_shape(form.layout, n, k)
            integers = self.integers(height * width, torch.uint8).view(torch.int8)
            return QuantizedWeight.trusted(form, integers, self.floats(n))
        data = self.integers((n * k + 1) // 2, torch.uint8)
        # The GEMV kernel loads four scales at once, and takes only weights that allow it.
        blocks = ceil_div(n * k, form.blocksize)
        padded = ceil_div(blocks, 4) * 4
        if form.nested_blocksize:
            scales = self.integers(padded, torch.uint8)
            tables = self.floats(SCALE_SCALES_AT + ceil_div(padded, form.nested_blocksize))
        else:
            scales, tables = self.floats(padded), self.floats(16)
        if form.scheme.codebook is not None:  # bitsandbytes' operators have them built in
            tables[:16] = form.scheme.codebook
        return QuantizedWeight.trusted(form, data, scales[:blocks], tables)

    def groups(self, grouping: Grouping | None, rows: int) -> Groups | None:
        """The first expert has no rows, the last has most, and some rows have no expert."""
        if grouping is None:
            return None
        size = grouping.size
        drawn = self.integers(rows, torch.int32, 1, 2 * size + 1)
        experts = drawn.where(drawn <= size, size - 1)
        experts[0] = size - 1  # or the result might be all zeros
        return Groups(size, experts).sorted() if grouping.sorted else Groups(size, experts)

    def adapter(self, spec: Any, n: int, k: int, mask: MaskKind | None = None) -> Adapter:
        """Of the rank, dtype and groups of a `WeightSpec` or an `AdapterSpec`."""
        stack = () if spec.groups is None else (spec.groups.size,)
        A = self.floats(*stack, spec.rank, k, dtype=spec.factor_dtype)
        # Of a size that gives the adapter and the weight like shares of the result.
        B = self.floats(*stack, n, spec.rank, dtype=spec.factor_dtype, most=(8 * spec.rank) ** -0.5)
        if mask is None:
            return Adapter(A, B, SCALING)
        stored = mask == "stored"
        drawn = self.floats(spec.rows, k) > -0.5 if stored else self.integers(2, torch.int32)
        return Adapter(A, B, SCALING, mask=Mask(drawn, _DROPOUT))

    def inputs(self, rows: int, width: int, dtype: torch.dtype, groups: Groups | None) -> Tensor:
        shared = groups is not None and rows % CHOICES == 0
        return self.floats(rows // CHOICES if shared else rows, width, dtype=dtype)

    def operands(self, spec: Spec) -> tuple[Any, ...]:
        return DEFINITIONS[spec.kernel].sample(spec, self)


def reference(spec: Spec, *operands: Any) -> Any:
    return DEFINITIONS[spec.kernel].reference(spec, *operands)


def dequantize(weight: QuantizedWeight) -> Tensor:
    """In float32, since a format is defined by its roundings."""
    form, scales, tables = weight.format, weight.scales, weight.tables
    if tables is None:
        return untile(weight.data, form.layout, *weight.shape) * scales[:, None] * (1 / 127)
    if form.nested_blocksize:
        outer = tables[SCALE_SCALES_AT + torch.arange(len(scales)) // form.nested_blocksize]
        scales = tables[SCALE_CODEBOOK_AT + scales.long()] * outer + tables[SCALE_OFFSET_AT]
    at = torch.arange(weight.shape.numel())
    packed = weight.data[at // 2].long()
    codes = torch.where(at % 2 == 0, packed >> 4, packed & 15)
    return (tables[codes] * scales[at // form.blocksize]).view(weight.shape)


def rows(t: Tensor, groups: Groups | None) -> Tensor:
    """As a matrix, with a token's row repeated for each of its choices."""
    t = t.double().view(-1, t.shape[-1])
    return t if groups is None else t.repeat_interleave(len(groups.experts) // len(t), 0)


def times(t: Tensor, matrices: Tensor, groups: Groups | None) -> Tensor:
    """Each row times the matrix, or times its expert's."""
    if groups is None:
        return t @ matrices.double()
    result = t.new_zeros(len(t), matrices.shape[-1])
    for expert, matrix in enumerate(matrices):
        result[groups.experts == expert] = t[groups.experts == expert] @ matrix.double()
    return result
