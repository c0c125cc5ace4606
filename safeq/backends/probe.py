"""The check of a kernel variant against the reference, on a small made-up input."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from safeq.backends import reference
from safeq.backends.specs import AdapterSpec, Launch, Spec, WeightSpec
from safeq.dropout import Mask
from safeq.weights import Format, QuantizedWeight
from safeq.weights.format import SCALE_SCALES_AT
from safeq.weights.layouts import padded_shape

_ROWS = 19
_SCALING = 0.75
_DROPOUT = 0.25


def _shorten(size: int) -> int:
    """Keeps the remainders that kernels specialize on, so probe and call share one binary."""
    return min(size, 256 + size % 64)


def miniature(spec: Spec) -> Spec:
    """The same request at the probe's size."""
    if isinstance(spec, AdapterSpec):
        return spec._replace(rows=_ROWS, width=_shorten(spec.width))
    form = spec.format._replace(
        kind="int8" if spec.format.kind == "int8" else "custom",
        out_features=_shorten(spec.format.out_features),
        in_features=_shorten(spec.format.in_features),
        dtype=torch.float32,
    )
    return spec._replace(format=form, rows=_ROWS if spec.rows else 0)


class Inputs:
    """Random arguments on the CPU, from a generator of their own."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, dtype: torch.dtype | None = torch.float32) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(-1, 1, generator=self.generator).to(dtype)

    def integers(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device="cpu").random_(generator=self.generator)

    def weight(self, form: Format) -> QuantizedWeight:
        n, k = form.out_features, form.in_features
        if form.kind == "int8":
            height, width = padded_shape(form.layout, n, k)
            return QuantizedWeight(
                form, self.integers(height * width, torch.uint8).view(torch.int8), self.floats(n)
            )
        data = self.integers((n * k + 1) // 2, torch.uint8)
        # The few-rows kernel loads four scales at once, and takes only weights that allow it.
        blocks = -(-n * k // (4 * form.blocksize)) * 4
        if not form.nested_blocksize:
            return QuantizedWeight(form, data, self.floats(blocks), self.floats(16))
        tables = self.floats(SCALE_SCALES_AT + -(-blocks // form.nested_blocksize))
        return QuantizedWeight(form, data, self.integers(blocks, torch.uint8), tables)

    def of_weight_kernel(self, spec: WeightSpec) -> tuple[Any, ...]:
        weight, n, k = self.weight(spec.format), spec.format.out_features, spec.format.in_features
        if spec.kernel == "dequantize":
            return (weight,)
        A = B = None
        if spec.rank:
            # Of a size that gives the adapter and the weight like shares of the result.
            A = self.floats(spec.rank, k, dtype=spec.factor_dtype)
            B = self.floats(n, spec.rank, dtype=spec.factor_dtype) / spec.rank**0.5
        if spec.kernel == "fold":
            return weight, A, B, _SCALING
        depth, width = (n, k) if spec.transposed else (k, n)
        out, x = (
            self.floats(spec.rows, width, dtype=spec.out_dtype),
            self.floats(spec.rows, depth, dtype=spec.math.compute),
        )
        bias = self.floats(width, dtype=spec.bias_dtype) if spec.bias_dtype else None
        low = self.floats(spec.rows, spec.rank) if spec.given_low else None
        return out, x, weight, bias, A, B, _SCALING, low

    def of_adapter_kernel(self, spec: AdapterSpec) -> tuple[Any, ...]:
        t, low = (
            self.floats(spec.rows, spec.width, dtype=spec.dtype),
            self.floats(spec.rows, spec.rank),
        )
        shape = (spec.rank, spec.width) if spec.is_a else (spec.width, spec.rank)
        factor = self.floats(*shape, dtype=spec.factor_dtype)
        mask = Mask(self.integers(2, torch.int32), _DROPOUT) if spec.masked else None
        if spec.kernel == "project":
            return t, factor, _SCALING, mask
        if spec.kernel == "outer":
            return t, low, factor, _SCALING, mask
        return t, low, factor, mask


def arguments(spec: Spec, device: torch.device) -> tuple[Any, ...]:
    """The same arguments for the spec each time, on the device."""

    def move(value: Any) -> Any:
        if isinstance(value, QuantizedWeight):
            return QuantizedWeight(
                value.format, move(value.data), move(value.scales), move(value.tables)
            )
        if isinstance(value, Mask):
            return Mask(move(value.seed), _DROPOUT)
        return value.to(device) if isinstance(value, Tensor) else value

    inputs = Inputs()
    made = (
        inputs.of_adapter_kernel(spec)
        if isinstance(spec, AdapterSpec)
        else inputs.of_weight_kernel(spec)
    )
    return tree_map(move, made)


def _results(launch: Launch, spec: Spec, device: torch.device) -> list[Tensor]:
    given = arguments(spec, device)
    returned = launch(*given)
    return [
        t.cpu() for t in tree_leaves(given[0] if returned is None else returned) if t is not None
    ]


def disagreement(spec: Spec, launch: Launch) -> str | None:
    """How the launcher, bound to the miniature spec, differs from the reference."""
    cpu = torch.device("cpu")  # where no TF32 setting can blur the reference
    expected = _results(reference.bind(spec._replace(device=cpu)), spec, cpu)
    for got, want in zip(_results(launch, spec, spec.device), expected, strict=True):
        # A fault shows as a large error; rounding stays within a few units of the coarsest dtype.
        coarsest = max(torch.finfo(dtype).eps for dtype in (*spec.math, want.dtype))
        limit = 0.0 if spec.kernel == "dequantize" else max(4 * coarsest, 1e-5)
        error = float((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30))
        if not error <= limit:
            return f"its relative error against the reference is {error:.1e}"
    return None
