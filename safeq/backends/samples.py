"""Made-up operands for any spec, from a generator of their own."""

from typing import Any

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.sizes import ceil_div
from safeq.backends.specs import AdapterSpec, Grouping, RowsSpec, Spec, WeightSpec
from safeq.dropout import Mask, MaskKind
from safeq.groups import Groups
from safeq.weights import Format, QuantizedWeight
from safeq.weights.format import SCALE_SCALES_AT
from safeq.weights.layouts import padded_shape
from safeq.weights.nibbles import CODEBOOKS

_SCALING = 2.75
_DROPOUT = 0.25
_CHOICES = 3  # experts that a token goes to, where the rows divide so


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
        if form.kind == "int8":
            height, width = padded_shape(form.layout, n, k)
            integers = self.integers(height * width, torch.uint8).view(torch.int8)
            return QuantizedWeight.trusted(form, integers, self.floats(n))
        data = self.integers((n * k + 1) // 2, torch.uint8)
        # The few-rows kernel loads four scales at once, and takes only weights that allow it.
        blocks = ceil_div(n * k, form.blocksize)
        padded = ceil_div(blocks, 4) * 4
        if form.nested_blocksize:
            scales = self.integers(padded, torch.uint8)
            tables = self.floats(SCALE_SCALES_AT + ceil_div(padded, form.nested_blocksize))
        else:
            scales, tables = self.floats(padded), self.floats(16)
        if form.kind in CODEBOOKS:  # bitsandbytes' operators have them built in
            tables[:16] = CODEBOOKS[form.kind]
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

    def adapter(
        self, spec: WeightSpec | AdapterSpec, n: int, k: int, mask: MaskKind | None
    ) -> Adapter:
        stack = () if spec.groups is None else (spec.groups.size,)
        A = self.floats(*stack, spec.rank, k, dtype=spec.factor_dtype)
        # Of a size that gives the adapter and the weight like shares of the result.
        B = self.floats(*stack, n, spec.rank, dtype=spec.factor_dtype, most=(8 * spec.rank) ** -0.5)
        if mask is None:
            return Adapter(A, B, _SCALING)
        stored = mask == "stored"
        drawn = self.floats(spec.rows, k) > -0.5 if stored else self.integers(2, torch.int32)
        return Adapter(A, B, _SCALING, mask=Mask(drawn, _DROPOUT))

    def inputs(self, rows: int, width: int, dtype: torch.dtype, groups: Groups | None) -> Tensor:
        shared = groups is not None and rows % _CHOICES == 0
        return self.floats(rows // _CHOICES if shared else rows, width, dtype=dtype)

    def operands(self, spec: Spec) -> dict[str, Any]:
        """By the names in `interface.py`."""
        if isinstance(spec, WeightSpec):
            return self._of_weight_kernel(spec)
        if isinstance(spec, AdapterSpec):
            return self._of_adapter_kernel(spec)
        return self._of_rows_kernel(spec)

    def _of_weight_kernel(self, spec: WeightSpec) -> dict[str, Any]:
        n, k = spec.format.out_features, spec.format.in_features
        experts = 1 if spec.groups is None else spec.groups.size
        weight = self.weight(spec.format._replace(out_features=experts * n))
        if spec.kernel == "dequantize":
            return {"weight": weight}
        adapter = self.adapter(spec, n, k, None) if spec.rank else None
        if spec.kernel in ("fold", "norms"):
            return {"weight": weight, "adapter": adapter}
        groups, bias = self.groups(spec.groups, spec.rows), None
        if spec.bias_dtype:
            stack = () if groups is None else (experts,)
            bias = self.floats(*stack, spec.out_width, dtype=spec.bias_dtype)
        if adapter and groups and not spec.transposed:  # as peft keeps it, the expert fastest
            adapter = adapter._replace(B=adapter.B.permute(1, 2, 0).contiguous().permute(2, 0, 1))
        return {
            "out": self.floats(spec.rows, spec.out_width, dtype=spec.out_dtype),
            "x": self.inputs(spec.rows, spec.x_width, spec.math.input, groups),
            "weight": weight,
            "bias": bias,
            "adapter": adapter,
            "xa": self.floats(spec.rows, spec.rank) if spec.given_xa else None,
            "groups": groups,
        }

    def _of_adapter_kernel(self, spec: AdapterSpec) -> dict[str, Any]:
        groups = self.groups(spec.groups, spec.rows)
        shared = {
            "adapter": self.adapter(spec, spec.width, spec.width, spec.mask),
            "groups": groups,
        }
        xa = self.floats(spec.rows, spec.rank)
        if spec.kernel == "expand":
            return {"out": self.floats(spec.rows, spec.width, dtype=spec.dtype), "xa": xa} | shared
        t = self.inputs(spec.rows, spec.width, spec.dtype, groups)
        return ({"t": t} if spec.kernel == "project" else {"t": t, "xa": xa}) | shared

    def _of_scaling_kernel(self, spec: RowsSpec) -> dict[str, Any]:
        read = self.floats(spec.rows, spec.width, dtype=spec.dtype)
        other = self.floats(spec.rows, spec.width, dtype=spec.other_dtype)
        gains = self.floats(spec.width)
        if spec.kernel == "scale_back":
            return {"dy": read, "z": other, "gains": gains}
        bias = self.floats(spec.width, dtype=spec.other_dtype)
        return {"out": other, "z": read, "gains": gains, "bias": bias}

    def _of_mixing_kernel(self, spec: RowsSpec, k: int = 75) -> dict[str, Any]:
        adapters = [
            Adapter(self.floats(rank, k), self.floats(spec.width, rank, most=0.02), _SCALING / rank)
            for rank in (3, 16, 1)
        ]
        return {
            "out": self.floats(spec.rows, 3, spec.width, dtype=spec.dtype, most=0.1),
            "x": self.floats(spec.rows, 3, k, dtype=spec.dtype),
            "adapters": adapters,
            "owners": [(row + 2) % 4 - 1 for row in range(spec.rows)],
        }

    def _of_rows_kernel(self, spec: RowsSpec) -> dict[str, Any]:
        if spec.kernel in ("scale", "scale_back"):
            return self._of_scaling_kernel(spec)
        if spec.kernel == "mix":
            return self._of_mixing_kernel(spec)
        if spec.kernel == "combine":
            y = self.floats(spec.rows * _CHOICES, spec.width, dtype=spec.dtype)
            return {"y": y, "weights": self.floats(spec.rows, _CHOICES, dtype=spec.other_dtype)}
        groups = self.groups(Grouping(4, sorted=True), spec.rows)
        t = self.inputs(
            spec.rows, spec.width, spec.dtype, groups if spec.kernel == "gather" else None
        )
        out = self.floats(spec.rows, spec.width, dtype=spec.other_dtype)
        return {"out": out, "t": t, "groups": groups, "first": 2, "stop": 4}
