"""Each Triton kernel's grid, scratch memory and arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from safeq.backends.hardware import ceil_div, log2_or_minus_one
from safeq.backends.specs import AdapterSpec, Launch, Math, WeightSpec
from safeq.backends.triton.compiled import Compiled
from safeq.backends.triton.tuning import Multiply, Outer, Tile
from safeq.dropout import Mask
from safeq.triton_kernels.adapter import (
    expand_kernel,
    outer_kernel,
    project_kernel,
    sum_parts_kernel,
)
from safeq.triton_kernels.dequantize import dequantize_kernel
from safeq.triton_kernels.multiply import multiply_kernel
from safeq.weights import QuantizedWeight

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def _math_constants(dtypes: Math) -> tuple[Any, str]:
    """Float32 compute stays exact; float32 adapters beside a 16-bit base take three TF32 passes."""
    return _DTYPES[dtypes.adapter], "ieee" if dtypes.compute == torch.float32 else "tf32x3"


def _weight_constants(spec: WeightSpec) -> tuple[Any, ...]:
    _, n, k, _, blocksize, nested_blocksize, layout = spec.format
    run = math.gcd(k, blocksize, 64)
    shifts = log2_or_minus_one(blocksize), log2_or_minus_one(nested_blocksize)
    return n, k, *shifts, layout, run, spec.rank, *_math_constants(spec.math)


def _compile_adapter_kernel(kernel: Any, spec: AdapterSpec, tile: Tile, *more: Any) -> Compiled:
    constants = (
        spec.width,
        spec.rank,
        spec.is_a,
        *_math_constants(spec.math),
        tile.rows,
        tile.columns,
        tile.ranks,
    )
    return Compiled(kernel, spec.device, *constants, *more, warps=tile.warps, stages=tile.stages)


def _mask_arguments(mask: Mask | None) -> tuple[Tensor | None, int]:
    return (None, 0) if mask is None else (mask.seed, mask.threshold)


def _floats(device: torch.device, *shape: int) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32, device=device)


def _narrower(spec: AdapterSpec) -> Callable[[Tensor], Tensor]:
    """Casts a thin operand beforehand where every program converting it would take longer."""
    dtype = spec.math.adapter
    return (lambda t: t.detach().to(dtype)) if spec.rank > 32 else (lambda t: t)


def _summer(device: torch.device, parts: int) -> Callable[[Tensor, Tensor], Tensor]:
    at_once, size = 8, 256
    kernel = Compiled(sum_parts_kernel, device, parts, at_once, size, warps=4)

    def add_up(shares: Tensor, out: Tensor) -> Tensor:
        count = out.numel()
        kernel((ceil_div(count, size), 1, 1), shares, out, count)
        return out

    return add_up


def dequantize(spec: WeightSpec, tile: Tile) -> Launch:
    _, n, k, *_ = spec.format
    constants = *_weight_constants(spec), tile.rows, tile.columns, tile.ranks
    kernel = Compiled(
        dequantize_kernel, spec.device, *constants, warps=tile.warps, stages=tile.stages
    )
    grid = ceil_div(n, tile.rows) * ceil_div(k, tile.columns), 1, 1

    def launch(
        weight: QuantizedWeight,
        A: Tensor | None = None,
        B: Tensor | None = None,
        scaling: float = 0.0,
    ) -> Tensor:
        out = torch.empty(n, k, dtype=spec.math.compute, device=spec.device)
        kernel(grid, weight.data, weight.scales, weight.tables, A, B, out, scaling)
        return out

    return launch


def _project_in_parts(spec: AdapterSpec, tile: Tile) -> Launch:
    kernel = _compile_adapter_kernel(project_kernel, spec, tile)
    rank_tiles, narrow = ceil_div(spec.rank, tile.ranks), _narrower(spec)

    def launch(t: Tensor, factor: Tensor, scaling: float, mask: Mask | None) -> Tensor:
        rows, (seed, threshold) = t.numel() // spec.width, _mask_arguments(mask)
        low = _floats(spec.device, tile.parts * rows, spec.rank)
        kernel(
            (ceil_div(rows, tile.rows), rank_tiles, tile.parts),
            t,
            narrow(factor),
            seed,
            low,
            rows,
            threshold,
            scaling,
            tile.parts,
        )
        return low

    return launch


def project(spec: AdapterSpec, tile: Tile) -> Launch:
    in_parts, add_up = _project_in_parts(spec, tile), _summer(spec.device, tile.parts)

    def launch(t: Tensor, factor: Tensor, scaling: float, mask: Mask | None) -> Tensor:
        shares = in_parts(t, factor, scaling, mask)
        return add_up(shares, _floats(spec.device, t.numel() // spec.width, spec.rank))

    return launch if tile.parts > 1 else in_parts


def outer(spec: AdapterSpec, variant: Outer) -> Launch:
    tile, device, narrow = variant.tile, spec.device, _narrower(spec)
    kernel = _compile_adapter_kernel(outer_kernel, spec, tile)
    grid = strips, _, parts = (
        ceil_div(spec.width, tile.columns),
        ceil_div(spec.rank, tile.ranks),
        tile.parts,
    )
    add_parts, add_strips = _summer(device, parts), _summer(device, strips)
    project_apart = project(spec, variant.projection) if variant.projection else None

    def launch(
        t: Tensor, low: Tensor, factor: Tensor, scaling: float, mask: Mask | None
    ) -> tuple[Tensor, Tensor | None]:
        rows, (seed, threshold) = t.numel() // spec.width, _mask_arguments(mask)
        gradient = torch.empty_like(factor)
        shares = _floats(device, parts, spec.width, spec.rank) if parts > 1 else gradient
        projected = (
            _floats(device, strips, rows, spec.rank)
            if spec.projects and not project_apart
            else None
        )
        kernel(
            grid, t, narrow(low), factor, seed, shares, projected, rows, threshold, scaling, parts
        )
        if parts > 1:
            add_parts(shares, gradient)
        if projected is not None:
            return gradient, add_strips(projected, _floats(device, rows, spec.rank))
        return gradient, project_apart(t, factor, scaling, mask) if project_apart else None

    return launch


def expand(spec: AdapterSpec, tile: Tile) -> Launch:
    kernel = _compile_adapter_kernel(expand_kernel, spec, tile, spec.accumulates)
    across, narrow = ceil_div(spec.width, tile.columns), _narrower(spec)

    def launch(out: Tensor, low: Tensor, factor: Tensor, mask: Mask | None) -> None:
        rows, (seed, threshold) = out.numel() // spec.width, _mask_arguments(mask)
        kernel(
            (ceil_div(rows, tile.rows) * across, 1, 1),
            out,
            narrow(low),
            narrow(factor),
            seed,
            rows,
            threshold,
        )

    return launch


def multiply(spec: WeightSpec, variant: Multiply) -> Launch:
    _, n, k, *_ = spec.format
    depth, width = (n, k) if spec.transposed else (k, n)
    tile, splits, projection = variant.tile, variant.tile.parts, variant.projection
    constants = (
        *_weight_constants(spec),
        spec.transposed,
        tile.columns,
        tile.rows,
        variant.step,
        tile.ranks,
    )
    kernel = Compiled(
        multiply_kernel, spec.device, *constants, warps=tile.warps, stages=tile.stages
    )
    add_up = _summer(spec.device, splits)
    project_input = _project_in_parts(spec.projection(), projection) if projection else None
    low_parts = projection.parts if projection else 1

    def launch(
        out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None,
        A: Tensor | None, B: Tensor | None, scaling: float, low: Tensor | None,
    ) -> None:  # fmt: skip
        rows = x.numel() // depth
        if project_input:
            low = project_input(x, A, scaling, None)
        shares = _floats(spec.device, splits, rows, width) if splits > 1 else out
        grid = ceil_div(rows, tile.rows), ceil_div(width, tile.columns), splits
        up = A if spec.transposed else B
        kernel(
            grid,
            weight.data,
            weight.scales,
            weight.tables,
            x,
            bias,
            low,
            up,
            shares,
            rows,
            low_parts,
            splits,
        )
        if splits > 1:
            add_up(shares, out)

    return launch


LAUNCHERS: dict[str, Callable[[Any, Any], Launch]] = {
    "dequantize": dequantize,
    "fold": dequantize,
    "multiply": multiply,
    "project": project,
    "outer": outer,
    "expand": expand,
}
