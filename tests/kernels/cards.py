"""The profiles of cards that the tests may not have, from the properties that torch reports."""

from types import SimpleNamespace

import torch

from safeq.backends.profile import gpu_profile

# Compute capability, processors, KiB of shared memory, MiB of L2, memory MHz and bus bits.
NVIDIA = {
    "T4": (75, 40, 64, 4, 5001, 256),
    "A100": (80, 108, 163, 40, 1593, 5120),
    "RTX 3090": (86, 82, 99, 6, 9751, 384),
    "RTX 4090": (89, 128, 99, 72, 10501, 384),
    "H100": (90, 132, 227, 50, 2619, 5120),
    "RTX 5090": (120, 170, 99, 96, 14001, 512),
}
CARDS = [*NVIDIA, "ROCm"]


def properties(card):
    capability, processors, shared, l2, clock, bus = NVIDIA[card]
    return SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=processors,
        shared_memory_per_block_optin=shared << 10,
        L2_cache_size=l2 << 20,
        memory_clock_rate=1000 * clock,
        memory_bus_width=bus,
    )


def profile(card, device="cpu"):
    """By default for tensors on the CPU, which the emulator and Triton's interpreter take."""
    rocm = card == "ROCm"
    return gpu_profile(torch.device(device), None if rocm else properties(card), rocm)
