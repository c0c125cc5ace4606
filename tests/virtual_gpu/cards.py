"""The properties of cards that the tests may not have."""

from typing import NamedTuple


class Card(NamedTuple):
    capability: int
    sm_count: int
    shared_kib: int
    l2_mib: int
    memory_mhz: int
    bus_bits: int
    memory_gib: int


NVIDIA = {
    "T4": Card(75, 40, 64, 4, 5001, 256, 15),
    "A100": Card(80, 108, 163, 40, 1593, 5120, 80),
    "RTX 3090": Card(86, 82, 99, 6, 9751, 384, 24),
    "RTX 4090": Card(89, 128, 99, 72, 10501, 384, 24),
    "H100": Card(90, 132, 227, 50, 2619, 5120, 80),
    "RTX 5090": Card(120, 170, 99, 96, 14001, 512, 32),
}
