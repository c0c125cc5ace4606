"""The CPU backend: `safeq._cpu`, for x86-64 processors with AVX2 or AVX512-BF16."""

import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType

import torch

from safeq.backends import cpu_adapters, native
from safeq.backends.interface import Launcher
from safeq.backends.profile import DeviceProfile
from safeq.backends.specs import RowsSpec, WeightSpec

KERNELS: tuple[str, ...] = ("dequantize", "multiply", *cpu_adapters.KERNELS)
_FRESH_PAGES = 2**24  # from so many weights on, the system pages a dense copy in on every call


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
    """Beyond these for each weight, torch's product gains more than dequantizing for it costs."""
    dtype, large = (
        spec.math.input,
        spec.format.out_features * spec.format.in_features >= _FRESH_PAGES,
    )
    has_matrix_tiles = _extension().has_matrix_tiles()
    if not spec.profile.multiplies_16_bits or (dtype == torch.float16 and not has_matrix_tiles):
        return math.inf  # torch's product is no faster, even on a weight that is dense already
    if instruction_set() == "AVX2":  # torch has AVX512 here
        return 128 if large else 32
    if spec.transposed and spec.groups is None:
        return 0
    if dtype == torch.bfloat16 and has_matrix_tiles:
        return 32
    return 1024 if large or dtype != torch.bfloat16 or spec.groups else 128


def choose(spec: WeightSpec | RowsSpec) -> native.Variant | str:
    if isinstance(spec, RowsSpec):
        return native.Variant()
    step = 32 if spec.kernel == "dequantize" else 64
    form = spec.format
    if form.layout != "row" or form.in_features % step or form.blocksize % step:
        return f"its rows are tiled, or they and its blocks are not multiples of {step}"
    rows = spec.rows if spec.groups is None else spec.groups.rows_each(spec.rows)
    if rows > _most_rows(spec):
        return "dequantizing for torch's product is faster"
    return native.Variant(xa_splits=0)


def code_of(variant: native.Variant) -> native.Variant:
    return variant


def bind(spec: WeightSpec | RowsSpec, variant: native.Variant) -> Launcher:
    if isinstance(spec, RowsSpec) or spec.kernel == "norms":
        return cpu_adapters.bind(_extension(), spec)
    return native.bind(_extension(), spec, variant)
