"""Arguments and scratch memory that several Triton kernels take in the same way."""

from collections.abc import Callable
from math import gcd
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from safeq.backends.sizes import ceil_div, log2_or_minus_one
from safeq.backends.specs import Math
from safeq.backends.triton.compiled import Compiled
from safeq.groups import Groups
from safeq.triton_kernels.adapter import sum_splits_kernel
from safeq.weights import Format

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def format_constants(form: Format) -> tuple[Any, ...]:
    """What `decode_tile` takes, from N to RUN."""
    return (
        form.out_features,
        form.in_features,
        log2_or_minus_one(form.blocksize),
        log2_or_minus_one(form.nested_blocksize),
        form.layout,
        gcd(form.in_features, form.blocksize, 64),
    )


def math_constants(math: Math) -> tuple[Any, str]:
    """Float32 compute stays exact; float32 adapters beside a 16-bit base take three TF32 passes."""
    return DTYPES[math.adapter], "ieee" if math.input == torch.float32 else "tf32x3"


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


def summer(device: torch.device, splits: int) -> Callable[[Tensor, Tensor], Tensor]:
    at_once, size = 8, 256
    kernel = Compiled(sum_splits_kernel, device, splits, at_once, size, warps=4)

    def add_up(shares: Tensor, out: Tensor) -> Tensor:
        count = out.numel()
        kernel((ceil_div(count, size), 1, 1), shares, out, count)
        return out

    return add_up
