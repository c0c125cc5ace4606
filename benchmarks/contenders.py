"""Who competes. Nothing here imports peft, which Unsloth must precede."""

import functools
import importlib
import importlib.util
import os
import tempfile
from types import ModuleType
from typing import Any

import torch

# A name may carry options, as in "safeq+int8+memory".
SAFEQ, PEFT, UNSLOTH = "safeq", "peft", "unsloth"
LAYERS_ONLY = "safeq+no-dedup+no-fuse"
TRITON, OPERATORS = "safeq-triton", "safeq-bitsandbytes"  # safeq with that backend forced
# On an AVX512-BF16 CPU, stock in eval mode rewrites a 4-bit weight for a fused kernel, which rounds
# the scales and computes in bfloat16 whatever was asked. "peft" has that switched off.
REPACKED = "peft-repacked"
PARAMETRIZED, EXPERTS4BIT = "replace_parameter_4bit", "experts4bit-qlora"
FLOOR = "dense"  # an unquantized weight with no adapter, or a plain copy

_PACKAGES = {UNSLOTH: "unsloth", "liger": "liger_kernel", EXPERTS4BIT: "experts4bit_qlora"}
_NEED_A_GPU = {UNSLOTH, TRITON, "liger", "graphs", "no-graphs"}
_PATCH_OPTIONS: dict[str, tuple[str, Any]] = {
    "no-dedup": ("dedup", False),
    "no-fuse": ("fuse", False),
    "no-graphs": ("graphs", False),
    "graphs": ("graphs", True),
    "memory": ("memory", 0.9),
    "int8": ("matmul", "int8"),
    "int8-backward": ("matmul", "int8-backward"),
}


def is_ours(contender: str) -> bool:
    return contender.startswith(SAFEQ)


def forced_backend(contender: str) -> str:
    return contender.partition(f"{SAFEQ}-")[2]


def patch_options(contender: str) -> dict[str, Any]:
    """What the parts of its name ask of `safeq.patch`."""
    return dict(_PATCH_OPTIONS[part] for part in contender.split("+") if part in _PATCH_OPTIONS)


def can_run(contender: str, device: torch.device) -> bool:
    if contender == REPACKED:
        from bitsandbytes.functional import has_avx512bf16

        return device.type == "cpu" and has_avx512bf16()
    parts = set(contender.split("+"))
    if device.type == "cpu" and parts & _NEED_A_GPU:
        return False
    return all(importlib.util.find_spec(_PACKAGES[part]) for part in parts & set(_PACKAGES))


def set_repacking(model: torch.nn.Module, contender: str) -> None:
    for module in model.modules():
        if contender != REPACKED and hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


@functools.cache
def unsloth() -> ModuleType:
    """Import Unsloth at its fastest. It patches peft and bitsandbytes for the whole process."""
    os.environ["UNSLOTH_DECODE_CUDA_GRAPHS"] = "1"
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    os.chdir(tempfile.mkdtemp(prefix="unsloth-"))  # it writes caches to the working directory
    importlib.import_module("unsloth")
    importlib.import_module("unsloth.kernels")
    return importlib.import_module("unsloth")
