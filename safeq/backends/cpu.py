"""The CPU backend: `safeq._cpu`, for x86-64 processors with AVX2 or AVX512-BF16."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from safeq.backends import native
from safeq.backends.adapter import Adapter
from safeq.backends.device import DeviceProfile, empty
from safeq.backends.native import DTYPES, addresses, format_of
from safeq.backends.specs import Launcher, Spec
from safeq.backends.specs.attention import RopeSpec
from safeq.backends.specs.dora import ScaleSpec
from safeq.backends.specs.fusion import Norm, NormSpec
from safeq.backends.specs.multi_lora import MultiLoraSpec
from safeq.backends.specs.weight import WeightSpec
from safeq.weights import QuantizedWeight

_FRESH_PAGES = 2**24  # from so many weights on, the system pages a dense copy in on every call
_MOST_GATED_ROWS = 16  # the epilogue saves calls, which count only for a few


def _extension() -> ModuleType:
    return importlib.import_module("safeq._cpu")


@functools.cache
def instruction_set() -> str | None:
    """Selects the best kernels that torch would use too, so ATEN_CPU_CAPABILITY caps both."""
    allowed = {"AVX512": ("AVX512-BF16", "AVX2"), "AVX2": ("AVX2",)}
    for name in allowed.get(torch.backends.cpu.get_cpu_capability(), ()):
        if name in _extension().instruction_sets():
            _extension().select(name)
            return name
    return None


@functools.cache
def unavailable(profile: DeviceProfile, forced: bool) -> str | None:
    if not profile.is_cpu:
        return "not a CPU"
    try:
        return None if instruction_set() else "the processor has no AVX2, or torch is kept from it"
    except ModuleNotFoundError:
        return "safeq was installed without its CPU kernels, which need g++ on x86-64 Linux"
    except ImportError as error:
        return f"safeq._cpu does not load: {error}"


def fingerprint() -> Callable[..., bytes]:
    """Hashes memory, given each part's address and then its size."""
    return _extension().fingerprint


def _most_rows(spec: WeightSpec) -> float:
    """Beyond these for each weight, torch's matmul gains more than dequantizing for it costs."""
    dtype = spec.dtypes.input
    large = spec.format.out_features * spec.format.in_features >= _FRESH_PAGES
    has_matrix_tiles = _extension().has_matrix_tiles()
    if not spec.profile.fast_16_bit_matmul or (dtype == torch.float16 and not has_matrix_tiles):
        return math.inf  # torch's matmul is no faster, even on a weight that is dense already
    if instruction_set() == "AVX2":  # torch has AVX512 here
        return 128 if large else 32
    if spec.transposed and spec.groups is None:
        return 0
    if dtype == torch.bfloat16 and has_matrix_tiles:
        return 32
    return 1024 if large or dtype != torch.bfloat16 or spec.groups else 128


def choose(spec: Spec) -> native.Variant | str:
    if isinstance(spec, RopeSpec) and not spec.dtype == spec.table_dtype == spec.out_dtype:
        return "its operands differ in dtype"
    if isinstance(spec, RopeSpec) and not spec.one_token:
        return "it takes one token for each row"
    if not isinstance(spec, WeightSpec):
        return native.Variant()
    step = 32 if spec.kernel == "dequantize" else 64
    form = spec.format
    if form.layout != "row" or form.in_features % step:
        return f"its rows are tiled, or not multiples of {step} long"
    if 0 < form.blocksize * form.nested_blocksize < step:
        return "its second-level scales are too close together"
    rows = spec.rows if spec.groups is None else spec.groups.rows_each(spec.rows)
    if spec.activation and rows > _MOST_GATED_ROWS:
        return "its epilogue is for a few rows"
    if rows > min(map(_most_rows, spec.each())):
        return "dequantizing for torch's matmul is faster"
    return native.Variant(xa_splits=0)


def code_of(variant: native.Variant) -> native.Variant:
    return variant


def _factors(adapters: Sequence[Adapter]) -> list[tuple[int, int, int, int, float]]:
    return [
        (a.A.data_ptr(), a.B.data_ptr(), DTYPES[a.A.dtype], a.A.shape[0], a.scaling)
        for a in adapters
    ]


def _norms(spec: WeightSpec) -> Launcher:
    run, form, device = _extension().norms, format_of(_extension(), spec), spec.profile.device
    dtypes = DTYPES[spec.dtypes.dequantized], DTYPES[spec.dtypes.adapter]

    def launch(weight: QuantizedWeight, adapter: Adapter) -> Tensor:
        out = torch.empty(spec.format.out_features, dtype=torch.float32, device=device)
        run(form, *addresses(weight), *dtypes, *_factors([adapter]), out.data_ptr())
        return out

    return launch


def _scale(spec: ScaleSpec) -> Launcher:
    run, width = _extension().scale, spec.width
    read, written = DTYPES[spec.z_dtype], DTYPES[spec.out_dtype]

    def launch(out: Tensor, z: Tensor, dora_scale: Tensor, bias: Tensor | None) -> None:
        added = (0, 0) if bias is None else (bias.data_ptr(), DTYPES[bias.dtype])
        rows = z.numel() // width
        run(
            (out.data_ptr(), written),
            (z.data_ptr(), read),
            dora_scale.data_ptr(),
            added,
            rows,
            width,
        )

    return launch


def _scale_back(spec: ScaleSpec) -> Launcher:
    run, width = _extension().scale_back, spec.width
    of_dy, of_z = DTYPES[spec.out_dtype], DTYPES[spec.z_dtype]

    def launch(dy: Tensor, z: Tensor, dora_scale: Tensor) -> tuple[Tensor, Tensor]:
        dz, sums = torch.empty_like(z), torch.empty_like(dora_scale)
        run(
            (dz.data_ptr(), of_z), sums.data_ptr(), (dy.data_ptr(), of_dy), (z.data_ptr(), of_z),
            dora_scale.data_ptr(), z.numel() // width, width,
        )  # fmt: skip
        return dz, sums

    return launch


def _multi_lora(spec: MultiLoraSpec) -> Launcher:
    run, width = _extension().multi_lora, spec.width

    def launch(out: Tensor, x: Tensor, adapters: Sequence[Adapter], owners: Sequence[int]) -> None:
        length = out.numel() // (width * len(owners))
        tensors = (out.data_ptr(), DTYPES[out.dtype]), (x.data_ptr(), DTYPES[x.dtype])
        run(*tensors, _factors(adapters), owners, length, x.shape[-1], width)

    return launch


def _rms_norm(spec: NormSpec) -> Launcher:
    run, width = _extension().rms_norm, spec.width
    of_x, of_weight = DTYPES[spec.dtype], DTYPES[spec.weight_dtype]

    def launch(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        rows = x.numel() // width
        y, factors = empty(x, (*x.shape,), spec.dtype), empty(x, (rows,), torch.float32)
        operands = (x.data_ptr(), of_x), (norm.weight.data_ptr(), of_weight)
        run(y.data_ptr(), factors.data_ptr(), *operands, norm.eps, norm.offset, rows, width)
        return y, factors

    return launch


def _rope(spec: RopeSpec) -> Launcher:
    run, dtype = _extension().rope, DTYPES[spec.dtype]
    sizes = spec.channels, spec.rotated, spec.table_width

    def launch(
        q_out: Tensor, k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        tables, pitch = (cos.data_ptr(), sin.data_ptr()), spec.table_width * (cos.shape[0] > 1)
        for out, x in (q_out, q), (k_out, k):
            heads = *x.shape[:2], *x.stride()[:2]
            run(out.data_ptr(), (x.data_ptr(), dtype), *tables, *heads, pitch, *sizes)
        return q_out, k_out

    return launch


# The kernels that only this extension has.
_LAUNCHERS: dict[str, Callable[[Any], Launcher]] = {
    "norms": _norms,
    "scale": _scale,
    "scale_back": _scale_back,
    "multi_lora": _multi_lora,
    "rms_norm": _rms_norm,
    "rope": _rope,
}
KERNELS: tuple[str, ...] = ("dequantize", "matmul", *_LAUNCHERS)
SHARED_KERNELS: tuple[str, ...] = ("matmul",)


def bind(spec: Any, variant: native.Variant) -> Launcher:
    own = _LAUNCHERS.get(spec.kernel)
    return own(spec) if own else native.bind(_extension(), spec, variant)
