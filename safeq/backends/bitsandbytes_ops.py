"""The backend on bitsandbytes' operators, for the devices that safeq's own kernels do not take.

Its layers trust damaged state, but its operators are safe on a validated weight, and are tuned for
older NVIDIA cards, ROCm, XPU and Windows.
"""

from functools import partial

import torch
from torch import Tensor

from safeq.backends.device import DeviceProfile
from safeq.backends.specs import Launcher, outside_autograd
from safeq.backends.specs.dora import norms_in_torch
from safeq.backends.specs.weight import BaseMatmul, WeightSpec, dequantized_matmul, matmul_in_torch
from safeq.weights import QuantizedWeight
from safeq.weights.schemes import second_level

KERNELS: tuple[str, ...] = ("dequantize", "matmul", "norms")
SHARED_KERNELS: tuple[str, ...] = ()
_OPERATORS = torch.ops.bitsandbytes
_MOST_FUSED_ROWS = 1536  # past these, `gemm_4bit` itself dequantizes on every card
_MOST_INT8_ROWS = 64  # four digits of each still take less time than reading the weight twice
_MOST_INT8_WIDTH = 2**17  # so that a sum of products of bytes fits 32 bits


def unavailable(profile: DeviceProfile, forced: bool) -> str | None:
    return "its tensors hold no values" if profile.device.type == "meta" else None


def choose(spec: WeightSpec) -> bool | str:
    form = spec.format
    if form.kind not in ("nf4", "fp4", "int8"):
        return "its operators have only the NF4 and FP4 codebooks"
    if spec.groups is not None:
        return "it takes one expert at a time"
    if form.bits == 8:
        few = spec.kernel == "matmul" and not spec.transposed and spec.rows <= _MOST_INT8_ROWS
        fits = form.layout == "row" and form.in_features % 4 == 0
        if few and fits and form.in_features < _MOST_INT8_WIDTH and not spec.profile.is_cpu:
            return True
        return "torch dequantizes int8 as fast"
    if spec.profile.is_cpu:
        native = form.blocksize < 2048 and form.out_features * form.in_features % 2 == 0
        return native or "on a CPU it would compile a kernel for this weight"
    if spec.kernel != "matmul":
        return True
    fits = form.in_features % form.blocksize == 0 and form.nested_blocksize in (0, 256)
    fused = fits and not spec.transposed and spec.rows <= _MOST_FUSED_ROWS
    return fused or "dequantizing for torch's matmul is as fast"


def code_of(variant: bool) -> bool:
    return variant


def _dequantize_4bit(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    form, scales = weight.format, weight.scales
    if form.nested_blocksize and weight.tables is not None:
        codebook, offset, outer = second_level(weight.tables)
        scales = _OPERATORS.dequantize_blockwise.default(
            scales, outer, codebook, form.nested_blocksize, torch.float32
        ).add_(offset)
    # Its CPU kernel misplaces the scales of blocks that straddle rows, so those become one row.
    shape = (1, weight.shape.numel()) if form.in_features % form.blocksize else weight.shape
    return _OPERATORS.dequantize_4bit.default(
        weight.data, scales, form.blocksize, form.kind, shape, dtype
    ).view(weight.shape)


def _dequantize(spec: WeightSpec, weight: QuantizedWeight) -> Tensor:
    return _dequantize_4bit(weight, spec.dtypes.dequantized)


def _fused_4bit(spec: WeightSpec, x: Tensor, weight: QuantizedWeight, out: Tensor | None) -> Tensor:
    form, scales, nested = spec.format, weight.scales, {}
    if form.nested_blocksize and weight.tables is not None:
        codebook, offset, scales = second_level(weight.tables)
        nested = {"absmax_8bit": weight.scales, "absmax_code": codebook, "absmax_offset": offset}
    return _OPERATORS.gemm_4bit.default(
        x, weight.data.view(-1, 1), weight.shape, scales, form.blocksize, form.kind, **nested
    )


def _fused_int8(spec: WeightSpec, x: Tensor, weight: QuantizedWeight, out: Tensor | None) -> Tensor:
    """On the int8 tensor cores, without rounding x to 8 bits as stock does.

    Each row becomes 31-bit integers, whose four digits in base 256 are multiplied as four rows.
    """
    rows, x = len(x), x.float()
    largest = torch.linalg.vector_norm(x, torch.inf, 1, keepdim=True).clamp_(min=2.0**-96)
    # Adding 128 to each byte, carries and all, and flipping its top bit leaves signed digits.
    top_bits = 0x00808080
    integers = (x * (2.0**30 / largest)).int().add_(top_bits).bitwise_xor_(top_bits)
    digits = integers.view(torch.int8).view(rows, -1, 4).permute(2, 0, 1).reshape(4 * rows, -1)
    products = _OPERATORS.int8_linear_matmul.default(
        digits.contiguous(), weight.data.view(weight.shape)
    )
    lowest, low, high, highest = products.view(4, rows, -1).float()
    sums = highest.add_(high, alpha=2.0**-8).add_(low.add_(lowest, alpha=2.0**-8), alpha=2.0**-16)
    return sums.mul_(weight.scales).mul_(largest / (64 * 127))


def bind(spec: WeightSpec, variant: bool) -> Launcher:
    if spec.kernel == "dequantize":
        return outside_autograd(_dequantize, spec)
    if spec.kernel == "norms":
        return outside_autograd(partial(norms_in_torch, dequantize=_dequantize_4bit), spec)
    base: BaseMatmul = _fused_int8 if spec.format.bits == 8 else _fused_4bit
    if spec.profile.is_cpu:
        base = partial(dequantized_matmul, _dequantize_4bit)
    return outside_autograd(partial(matmul_in_torch, base_matmul=base), spec)
