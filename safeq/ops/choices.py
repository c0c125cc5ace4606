"""The kernels that a pass needs, chosen once for each kind of call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from safeq.backends.ladder import Choice, Kernel, kernel_for, remembered
from safeq.backends.specs import AdapterSpec, Math, WeightSpec
from safeq.weights import Format

# An adapter as far as it decides kernels: its rank, its dtype and whether dropout is on.
Factors = tuple[int, torch.dtype, bool]
Side = tuple[int, torch.dtype]  # the width and dtype of x or dY

# Kernels change at powers of two, and a few of them serve only a little way past one.
_LENGTHS = sorted({2**power + past for power in range(18) for past in (0, 8)})


class Product(NamedTuple):
    """For x W^T or dY W. Exactly one of the first three is there."""

    fused: Kernel | None = None
    fold: Kernel | None = None
    dequantize: Kernel | None = None
    project: Kernel | None = None  # going forward, unless the fused kernel does it
    add_term: Kernel | None = None  # if the adapter is neither fused nor folded
    write_term: Kernel | None = None


def _at_every_length(choose: Callable[..., Choice]) -> Callable[..., Choice]:
    """On a GPU, the first call readies the kernels of all lengths, so that no later one stalls."""

    @remembered
    def prepare(device: torch.device, *rest: Any) -> list[Choice]:
        return [choose(device, rows, *rest) for rows in _LENGTHS]

    @remembered
    def chosen(device: torch.device, rows: int, *rest: Any) -> Choice:
        if device.type == "cuda":
            prepare(device, *rest)
        return choose(device, rows, *rest)

    return chosen


def _adapter_kernel(
    device: torch.device, rows: int, math: Math, factors: Factors,
    name: str, side: Side, is_a: bool, projects: bool = False, accumulates: bool = False,
) -> Kernel:  # fmt: skip
    """Dropout acts on A's side only."""
    rank, dtype, masked = factors
    options = is_a, is_a and masked, projects, accumulates
    return kernel_for(AdapterSpec(name, device, math, rows, *side, rank, dtype, *options))


@remembered
def dequantizer(device: torch.device, form: Format, dtype: torch.dtype) -> Kernel:
    return kernel_for(WeightSpec("dequantize", device, form, Math(dtype, dtype)))


@_at_every_length
def product(
    device: torch.device, rows: int, form: Format, math: Math, factors: Factors | None,
    x_dtype: torch.dtype, out_dtype: torch.dtype, bias_dtype: torch.dtype | None, transposed: bool,
) -> Product:  # fmt: skip
    masked = factors is not None and factors[2]
    # Going back, the mask falls on the adapter's term after its product, so that cannot be fused.
    rank, factor_dtype = (0, None) if factors is None or (transposed and masked) else factors[:2]
    sizes, given_low = (device, form, math, rank, factor_dtype, rows), transposed or masked
    options = out_dtype, bias_dtype, transposed, rank > 0 and given_low
    fused = kernel_for(WeightSpec("multiply", *sizes, *options))
    base = Product(fused)
    # torch's own product serves only where no kernel can dequantize either.
    decode = dequantizer(device, form, math.compute) if fused.backend == "torch" else None
    if decode and decode.backend != "torch":
        base = Product(dequantize=decode)
        # A float32 result keeps more of a small adapter than a 16-bit weight would.
        if rank and not masked and out_dtype != torch.float32:
            fold = kernel_for(WeightSpec("fold", *sizes))
            if fold.backend != "torch":
                return Product(fold=fold)
    if factors is None:
        return base

    kernel = partial(_adapter_kernel, device, rows, math, factors)
    if not transposed and (masked or base.dequantize):
        base = base._replace(project=kernel("project", (form.in_features, x_dtype), True))
    if base.fused and rank:
        return base
    out = form.in_features if transposed else form.out_features, out_dtype
    return base._replace(
        add_term=kernel("expand", out, transposed, accumulates=True),
        write_term=base.dequantize and kernel("expand", out, transposed),
    )


@_at_every_length
def projection(device: torch.device, rows: int, math: Math, factors: Factors, dy: Side) -> Kernel:
    """dY B alone, for an adapter that is frozen."""
    return _adapter_kernel(device, rows, math, factors, "project", dy, False)


@_at_every_length
def gradients(
    device: torch.device, rows: int, math: Math, factors: Factors,
    wide: Side, narrow: Side, wide_is_a: bool,
) -> tuple[Kernel, Kernel, Kernel]:  # fmt: skip
    """The narrow side's projection, the wide side's gradient and projection, the last gradient."""
    kernel = partial(_adapter_kernel, device, rows, math, factors)
    return (
        kernel("project", narrow, not wide_is_a),
        kernel("outer", wide, wide_is_a, projects=True),
        kernel("outer", narrow, not wide_is_a),
    )
