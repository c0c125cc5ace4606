"""What is asked of a kernel, what it must compute, and how plain torch computes it.

Each file here defines the kernels of one operation: their spec, made-up operands for the self-test,
a float64 reference, and the version in plain torch that serves when no other backend does.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import torch

from safeq.backends.device import DeviceProfile
from safeq.backends.launch import Groups

# Takes the operands that the kernel's reference takes after the spec. It returns its results, or if
# it returns None, has written them to its first operand.
Launcher = Callable[..., Any]


class Spec(Protocol):
    """A call without its tensors: the key by which a kernel is chosen and remembered."""

    @property
    def kernel(self) -> str: ...

    @property
    def profile(self) -> DeviceProfile: ...

    @property
    def rows(self) -> int:
        """0 in a call if the kernel is the same for all lengths."""

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Those that its arithmetic may round to."""

    def miniature(self) -> "Spec":
        """The same at the self-test's size."""

    def _replace(self, *, rows: int = ...) -> "Spec": ...

    def __hash__(self) -> int: ...


class Definition(NamedTuple):
    """Each function takes the spec first."""

    sample: Callable[..., tuple[Any, ...]]  # the operands, from an `oracle.Samples`
    reference: Callable[..., Any]  # changes nothing, and returns what the kernel returns or writes
    in_torch: Callable[..., Any]  # takes every device and weight


DEFINITIONS: dict[str, Definition] = {}  # by kernel; the file that has its spec enters it


class ComputeDtypes(NamedTuple):
    """The dtypes of a call's arithmetic."""

    input: torch.dtype  # x and dY are rounded to this
    dequantized: torch.dtype  # of a dense copy of the weight
    matmul: torch.dtype  # of the base matmul's operands
    adapter: torch.dtype  # of the adapter's matmuls

    @staticmethod
    def uniform(base: torch.dtype, adapter: torch.dtype | None = None) -> "ComputeDtypes":
        return ComputeDtypes(base, base, base, adapter or base)

    def on(self, profile: DeviceProfile) -> "ComputeDtypes":
        """As the device does it best."""
        if profile.fast_16_bit_matmul:
            return self
        return ComputeDtypes(self.input, torch.float32, torch.float32, torch.float32)


class SegmentSpec(NamedTuple):
    """What sets one segment of a shared launch apart from the others."""

    width: int  # a weight's out_features, or that of the tensor which meets an adapter
    rank: int = 0
    biased: bool = False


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

    def miniature(self) -> "Grouping":
        return self._replace(size=4)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def log2_or_minus_one(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@lru_cache(maxsize=4096)  # quicker than a Python call
def row_bucket(rows: int) -> int:
    """Rounds up, so that few plans are remembered however many lengths there are."""
    if rows <= 8:
        return rows
    return (rows + 7) & -8 if rows <= 1024 else (rows + 1023) & -1024


def shorten(size: int, multiple: int = 0) -> int:
    """Keeps the remainders that kernels specialize on, so test and call share one binary."""
    return min(size, max(256, multiple) + size % 64)


def outside_autograd(kernel: Callable[..., Any], spec: Spec) -> Launcher:
    """Binds the spec, and keeps autograd and autocast away."""
    device_type = spec.profile.device.type

    def launch(*operands: Any) -> Any:
        # Entering both contexts would cost a small layer a tenth of its time.
        if not (torch.is_grad_enabled() or torch.is_autocast_enabled(device_type)):
            return kernel(spec, *operands)
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            return kernel(spec, *operands)

    return launch


def bind_torch(spec: Spec) -> Launcher:
    """The last backend."""
    return outside_autograd(DEFINITIONS[spec.kernel].in_torch, spec)
