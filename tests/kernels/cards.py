"""The profiles of cards that the tests may not have, from the properties that torch reports."""

from types import SimpleNamespace

import torch

from safeq.backends.device import gpu_profile
from tests.virtual_gpu.cards import NVIDIA

CARDS = [*NVIDIA, "ROCm"]


def properties(card):
    capability, sm_count, shared, l2, clock, bus, _ = NVIDIA[card]
    return SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=sm_count,
        shared_memory_per_block_optin=shared << 10,
        L2_cache_size=l2 << 20,
        memory_clock_rate=1000 * clock,
        memory_bus_width=bus,
    )


def profile(card, device="cpu"):
    """By default for tensors on the CPU, which serves to choose and compile kernels."""
    rocm = card == "ROCm"
    return gpu_profile(torch.device(device), None if rocm else properties(card), rocm)
