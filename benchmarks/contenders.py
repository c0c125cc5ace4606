"""Who runs in the layer benchmarks, and in which cases."""

import torch

from benchmarks import peers
from benchmarks.cases import Case

SAFEQ, TRITON, TORCH, PEFT, UNSLOTH = "safeq", "safeq-triton", "safeq-torch", "peft", "unsloth"
FLOOR = "dense"  # an unquantized weight with no adapter, or a plain copy
# On an AVX512-BF16 CPU, stock in eval mode rewrites a 4-bit weight for a fused kernel, which rounds
# the scales and computes in bfloat16 whatever was asked. "peft" has that switched off.
REPACKED = "peft-repacked"
FORCED_BACKEND = {TRITON: "triton", TORCH: "torch"}


def is_ours(contender: str) -> bool:
    return contender.startswith(SAFEQ)


def available(device: torch.device) -> list[str]:
    if device.type == "cpu":
        from bitsandbytes.functional import has_avx512bf16

        return [SAFEQ, TORCH, PEFT, *[REPACKED] * has_avx512bf16(), FLOOR]
    optional = [UNSLOTH] if peers.installed("unsloth") else []
    return [SAFEQ, TRITON, TORCH, PEFT, *optional, FLOOR]


def takes_part(contender: str, case: Case) -> bool:
    if case.group == "copy":
        return contender == FLOOR
    if case.group == "merge":
        return contender in (SAFEQ, PEFT)
    if contender == FLOOR:
        return case.group != "dequantize"
    if contender == REPACKED:
        return case.group in ("forward", "host") and case.format != "int8"
    if contender == TORCH:
        return case.model in ("135M", "8B")  # enough to show how slow the last resort is
    if contender == UNSLOTH:
        # It has no kernels for these cases, and hands them to peft.
        unfused = case.group == "training" and (case.bias or not case.rank)
        return not (unfused or case.format == "int8" or case.dtypes.inputs == torch.float32)
    return True


def waits_for_host(contender: str, case: Case) -> bool:
    """LLM.int8 reads its outlier columns back in every call, which no CUDA graph can hold."""
    return contender == PEFT and case.format == "int8" and case.group in ("forward", "training")
