"""Launching a Triton kernel without its dispatch, and the arguments that several kernels share."""

from collections.abc import Callable, Iterable
from math import gcd
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from safeq.backends.device import stream_of
from safeq.backends.launch import Groups
from safeq.backends.specs import ComputeDtypes, ceil_div, log2_or_minus_one
from safeq.triton_kernels.segments import sum_splits_kernel
from safeq.weights import Format

Tensors = tuple[Tensor, ...]  # one for each segment
DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Compiled:
    """One specialization of a kernel, whose trailing arguments are fixed.

    Callers keep the other arguments' dtypes and alignment the same, and the kernels do not
    specialize on the integers among them. So the first launch's binary serves all later ones.
    """

    def __init__(
        self, kernel: Any, device: torch.device, *fixed: Any, warps: int, stages: int = 1,
        **options: Any,
    ) -> None:  # fmt: skip
        self.kernel, self.stream, self.fixed = kernel, stream_of(device), fixed
        # Fused multiply-adds would change the last bit of nested scales.
        self.options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        self.options |= options
        self.binary: Any = None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        binary = self.binary
        if binary is None:  # the interpreter never has one
            self.binary = self.kernel[grid](*arguments, *self.fixed, **self.options)
        else:
            stream, no_hooks = self.stream(), (None, None, None)
            binary.run(
                *grid,
                stream,
                binary.function,
                binary.packed_metadata,
                *no_hooks,
                *arguments,
                *self.fixed,
            )


def format_constants(form: Format) -> tuple[Any, ...]:
    """What `dequantize_tile` takes, from N to RUN."""
    return (
        form.out_features,
        form.in_features,
        log2_or_minus_one(form.blocksize),
        log2_or_minus_one(form.nested_blocksize),
        form.layout,
        gcd(form.in_features, form.blocksize, 64),
    )


def dtype_constants(dtypes: ComputeDtypes) -> tuple[Any, str]:
    """Float32 compute stays exact; float32 adapters beside a 16-bit base take three TF32 passes."""
    return DTYPES[dtypes.adapter], "ieee" if dtypes.input == torch.float32 else "tf32x3"


def floats(device: torch.device, *shape: int) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32, device=device)


def group_arguments(groups: Groups | None) -> tuple[Any, ...]:
    if groups is None:
        return None, None, None, None
    return groups.experts, groups.order, groups.offsets, groups.size


def rows_and_fan_out(t: Tensor, width: int, groups: Groups | None) -> tuple[int, int | None]:
    """The result's rows, and how many of them each row of t feeds."""
    height = t.numel() // width
    return (
        (height, None) if groups is None else (len(groups.experts), len(groups.experts) // height)
    )


def row_tiles(rows: int, tile: int, groups: Groups | None) -> int:
    """As `find_rows` numbers them."""
    if groups is None:
        return ceil_div(rows, tile)
    return rows if groups.order is None else rows // tile + groups.size + 1


def unspecialized(integers: Iterable[int]) -> tuple[int, ...]:
    """32-bit integers as odd 64-bit ones, since `do_not_specialize` does not reach into a tuple."""
    return tuple([2**33 + 2 * integer + 1 for integer in integers])


def summer(device: torch.device, root: bool = False) -> Callable[[Tensors, Tensors], Tensors]:
    """Adds up each segment's splits, which lie one after the other, into its `out`."""
    at_once, size = 8, 256
    kernel = Compiled(sum_splits_kernel, device, at_once, size, root, warps=4)

    def add_up(shares: Tensors, outs: Tensors) -> Tensors:
        counts = [out.numel() for out in outs]
        splits = [part.numel() // count for part, count in zip(shares, counts, strict=True)]
        grid = ceil_div(max(counts), size), len(outs), 1
        kernel(grid, shares, outs, unspecialized(counts), unspecialized(splits))
        return outs

    return add_up
