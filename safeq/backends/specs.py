"""What is asked of a kernel, without the tensors: the key by which one is chosen and remembered.

The kernels' arguments and results are those of their namesakes in `reference`. Every tensor is
contiguous and starts on a multiple of 16 bytes; activations may have any number of leading axes.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch

from safeq.weights import Format


class Math(NamedTuple):
    """The dtypes that a call multiplies in."""

    compute: torch.dtype  # the base product's
    adapter: torch.dtype


class WeightSpec(NamedTuple):
    """For "dequantize", "fold" and "multiply"."""

    kernel: str
    device: torch.device
    format: Format
    math: Math
    rank: int = 0
    factor_dtype: torch.dtype | None = None  # of A and B
    rows: int = 0  # rounded up by `row_bucket`
    out_dtype: torch.dtype | None = None
    bias_dtype: torch.dtype | None = None
    transposed: bool = False
    given_low: bool = False

    @property
    def projects(self) -> bool:
        return self.kernel == "multiply" and self.rank > 0 and not self.given_low

    def projection(self) -> "AdapterSpec":
        """For the scaling * x A^T that a product needs unless it is given."""
        assert self.factor_dtype is not None
        return AdapterSpec(
            "project", self.device, self.math, self.rows, self.format.in_features,
            self.math.compute, self.rank, self.factor_dtype, is_a=True, masked=False,
        )  # fmt: skip


class AdapterSpec(NamedTuple):
    """For "project", "outer" and "expand"."""

    kernel: str
    device: torch.device
    math: Math
    rows: int
    width: int
    dtype: torch.dtype  # of the [rows, width] tensor
    rank: int
    factor_dtype: torch.dtype
    is_a: bool
    masked: bool
    projects: bool = False
    accumulates: bool = False


Spec = WeightSpec | AdapterSpec
Launch = Callable[..., Any]


class Backend(Protocol):
    KERNELS: tuple[str, ...]

    def unavailable(self, device: torch.device, forced: bool) -> str | None:
        """Why nothing of this backend runs on the device."""

    def choose(self, spec: Any) -> Hashable | str:
        """The variant (tile sizes and the like) that suits the spec, or why there is none."""

    def code_of(self, variant: Any) -> Hashable:
        """Equal for variants that run the same compiled code, which is then checked only once."""

    def bind(self, spec: Any, variant: Any) -> Launch:
        """A launcher for the spec. A variant is right for any number of rows and features."""


def row_bucket(rows: int) -> int:
    """Rounds up, so that few specs are remembered however many lengths there are."""
    if rows <= 8:
        return rows
    return (rows + 7) & -8 if rows <= 1024 else (rows + 1023) & -1024
