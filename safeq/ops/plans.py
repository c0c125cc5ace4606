"""The ways to compute a product, each a short sequence of kernels that are already chosen.

The base product's kernel depends on shape and format alone, so B = 0 changes no bit.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from safeq.adapter import Adapter
from safeq.backends.dispatch import Kernel
from safeq.backends.interface import Dequantize, Expand, Fold, Multiply, Project
from safeq.backends.profile import DeviceProfile
from safeq.groups import Groups
from safeq.weights import QuantizedWeight


class Plan(Protocol):
    def run(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        """As `Multiply`, with x in any dtype, and under the adapter's mask."""

    def describe(self) -> str:
        """In a few words, for the report."""


@dataclass(frozen=True, slots=True)
class Fused:
    """One kernel multiplies straight from the packed bytes."""

    multiply: Kernel[Multiply]
    input_dtype: torch.dtype
    project: Kernel[Project] | None = None  # for x A^T under a mask
    # Going back, the mask falls on the adapter's term after its product, so that cannot be fused.
    add_term: Kernel[Expand] | None = None

    def run(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        inputs = x if x.dtype == self.input_dtype else x.detach().to(self.input_dtype)
        if self.project and adapter:
            xa = self.project.launch(x, adapter, groups)
        if self.add_term and adapter and xa is not None:
            self.multiply.launch(out, inputs, weight, bias, None, None, groups)
            self.add_term.launch(out, xa, adapter, groups)
        else:
            self.multiply.launch(out, inputs, weight, bias, adapter, xa, groups)

    def describe(self) -> str:
        backend = self.multiply.backend
        return backend if backend == "torch" else f"{backend} fused"


class InInt8(Fused):
    """Its kernel is "multiply_int8"."""

    __slots__ = ()

    def describe(self) -> str:
        return f"{self.multiply.backend} in int8"


@dataclass(frozen=True, slots=True)
class DenseProduct:
    """torch's product with a dense copy of the weight."""

    profile: DeviceProfile
    dtype: torch.dtype
    transposed: bool

    def run(self, out: Tensor, x: Tensor, dense: Tensor, start: Tensor | None) -> None:
        """out = start + x W^T or x W, where `start` is nothing, a bias or `out` itself."""
        dense = dense if self.transposed else dense.T
        x = x.detach().view(-1, dense.shape[0]).to(self.dtype)
        target = out.data.view(-1, dense.shape[1])
        if start is not None:
            start = target if start is out else start.detach().to(out.dtype)
        options: dict[str, Any] = {"out": target}
        if out.dtype != x.dtype:
            if not self.profile.widens_products:
                result = torch.mm(x, dense, out=x.new_empty(target.shape))  # `out` stops autocast
                torch.add(result, 0 if start is None else start, out=target)
                return
            options["out_dtype"] = out.dtype
            start = None if start is None else start.expand_as(target)
        if start is None:
            torch.mm(x, dense, **options)
        else:
            torch.addmm(start, x, dense, **options)

    def describe(self) -> str:
        return "cuBLAS" if self.profile.kind == "nvidia" else "torch"


@dataclass(frozen=True, slots=True)
class Folded:
    """The adapter is added to the weight as that is dequantized, and one dense product follows."""

    fold: Kernel[Fold]
    product: DenseProduct

    def run(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        assert adapter is not None
        self.product.run(out, x, self.fold.launch(weight, adapter), bias)

    def describe(self) -> str:
        return f"{self.fold.backend} fold + {self.product.describe()}"


@dataclass(frozen=True, slots=True)
class Dequantized:
    """A dense product, and beside it the adapter's own kernels."""

    dequantize: Kernel[Dequantize]
    product: DenseProduct
    project: Kernel[Project] | None = None
    add_term: Kernel[Expand] | None = None
    write_term: Kernel[Expand] | None = None

    def run(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        if self.project and adapter:
            xa = self.project.launch(x, adapter, None)
        if not (adapter and self.add_term and self.write_term) or xa is None:
            self.product.run(out, x, self.dequantize.launch(weight), bias)
        # Writing the term first saves a pass over an output too large for the cache. Otherwise it
        # goes last: with a bias or few tiles, cuBLAS rounds differently when it accumulates.
        elif bias is None and 2 * out.nbytes > self.product.profile.l2_bytes:
            self.write_term.launch(out, xa, adapter, None)
            self.product.run(out, x, self.dequantize.launch(weight), out)
        else:
            self.product.run(out, x, self.dequantize.launch(weight), bias)
            self.add_term.launch(out, xa, adapter, None)

    def describe(self) -> str:
        return f"{self.dequantize.backend} dequantize + {self.product.describe()}"


@dataclass(frozen=True, slots=True)
class Widened:
    """For a 16-bit result of another dtype than the product's, which no kernel writes."""

    in_float32: Plan

    def run(
        self, out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        adapter: Adapter | None, xa: Tensor | None, groups: Groups | None,
    ) -> None:  # fmt: skip
        wide = torch.empty_like(out, dtype=torch.float32)
        self.in_float32.run(wide, x, weight, bias, adapter, xa, groups)
        out.data.copy_(wide)

    def describe(self) -> str:
        return self.in_float32.describe()
