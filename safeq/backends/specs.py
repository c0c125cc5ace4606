"""What is asked of a kernel, without the tensors: the key by which one is chosen and remembered."""

from typing import Literal, NamedTuple

import torch

from safeq.backends.profile import DeviceProfile
from safeq.backends.sizes import ceil_div
from safeq.dropout import MaskKind
from safeq.groups import Groups
from safeq.weights import Format
from safeq.weights.narrowing import is_spread_evenly


class Math(NamedTuple):
    """The dtypes of a call's arithmetic."""

    input: torch.dtype  # x and dY are rounded to this
    decoded: torch.dtype  # of a dense copy of the weight
    product: torch.dtype  # of the base product's operands
    adapter: torch.dtype  # of the adapter's products

    @staticmethod
    def uniform(base: torch.dtype, adapter: torch.dtype | None = None) -> "Math":
        return Math(base, base, base, adapter or base)

    def on(self, profile: DeviceProfile) -> "Math":
        """As the device does it best."""
        if profile.multiplies_16_bits:
            return self
        return Math(self.input, torch.float32, torch.float32, torch.float32)


class Grouping(NamedTuple):
    """Row groups as far as they decide kernels."""

    size: int  # the number of experts
    sorted: bool  # False if rows are taken one by one

    @staticmethod
    def of(groups: Groups) -> "Grouping":
        return Grouping(groups.size, groups.order is not None)

    def rows_each(self, rows: int) -> int:
        """How many rows share a read of their expert, if routing is even."""
        return ceil_div(rows, self.size) if self.sorted else 1


class WeightSpec(NamedTuple):
    """For the kernels that read a quantized weight."""

    kernel: Literal["dequantize", "fold", "multiply", "multiply_int8", "norms"]
    profile: DeviceProfile
    format: Format  # with groups, of one expert
    math: Math
    rank: int = 0
    factor_dtype: torch.dtype | None = None  # of A and B
    rows: int = 0  # of the result, rounded up by `row_bucket`
    out_dtype: torch.dtype | None = None
    bias_dtype: torch.dtype | None = None
    transposed: bool = False
    given_xa: bool = False
    groups: Grouping | None = None
    tile: int = 0  # for "multiply_int8", whose tiles are timed against each other

    @property
    def x_width(self) -> int:
        """The length of the product's sums."""
        return self.format.out_features if self.transposed else self.format.in_features

    @property
    def out_width(self) -> int:
        return self.format.in_features if self.transposed else self.format.out_features

    @property
    def projects(self) -> bool:
        return self.kernel == "multiply" and self.rank > 0 and not self.given_xa

    @property
    def dithers(self) -> bool:
        """Whether a fold rounds up or down by a dither, rather than to the nearest value."""
        spread = is_spread_evenly(self.format)
        return self.kernel == "fold" and not spread and self.math.decoded != torch.float32

    def projection(self) -> "AdapterSpec":
        """For the scaling * x A^T that a product needs unless it is given."""
        assert self.factor_dtype is not None
        return AdapterSpec(
            "project", self.profile, self.math, self.rows, self.format.in_features,
            self.math.input, self.rank, self.factor_dtype, is_a=True, groups=self.groups,
        )  # fmt: skip


class AdapterSpec(NamedTuple):
    """For the products of a wide tensor with A or B."""

    kernel: Literal["project", "outer", "expand"]
    profile: DeviceProfile
    math: Math
    rows: int
    width: int
    dtype: torch.dtype  # of the [rows, width] tensor
    rank: int
    factor_dtype: torch.dtype
    is_a: bool  # which of the two factors it takes
    mask: MaskKind | None = None
    projects: bool = False
    accumulates: bool = False
    groups: Grouping | None = None


class RowsSpec(NamedTuple):
    """For the kernels that move, scale and add up rows."""

    kernel: Literal["gather", "scatter", "combine", "scale", "scale_back", "mix"]
    profile: DeviceProfile
    width: int
    dtype: torch.dtype  # of what is read
    other_dtype: torch.dtype  # of what is written, but see `Combine` and `Mix`
    rows: int = 0  # for the self-test; these kernels are the same for all lengths


Spec = WeightSpec | AdapterSpec | RowsSpec
