"""Compiles the fused kernels for a card, at real sizes: `python -m tests.fuse.offline CARD`."""

import sys

import torch

from safeq.backends import triton
from safeq.backends.oracle import Samples
from safeq.backends.specs.attention import AttendSpec, RopeSpec
from safeq.backends.specs.fusion import NormSpec
from tests.kernels.cards import profile
from tests.kernels.offline import compile_only, spilled_bytes


def main():
    card, dtype = profile(sys.argv[1]), torch.bfloat16
    binaries = compile_only(card.capability)
    for spec in (
        RopeSpec("rope", card, 128, 128, 128, dtype, torch.float32, torch.float32),
        RopeSpec("rope_back", card, 96, 48, 48, dtype, dtype, dtype, by_head=True),
        RopeSpec("rope_write", card, 256, 64, 64, dtype, dtype, dtype, one_token=True),
        AttendSpec("attend", card, 128, 4, dtype),
        AttendSpec("attend", card, 256, 16, dtype),
        NormSpec("rms_norm_back", card, 128, dtype, dtype),
        NormSpec("rms_norm_back", card, 5120, torch.float32, dtype),
        NormSpec("rms_norm_back", card, 16384, dtype, torch.float32),
    ):
        triton.bind(spec, triton.choose(spec))(*Samples(card.device).operands(spec.miniature()))
    for binary in binaries.values():
        spilled, shared = spilled_bytes(binary), binary.metadata.shared
        if spilled or shared > card.shared_bytes:
            sys.exit(f"{binary.name}: {spilled=}, {shared=}")
    print(*sorted({binary.name for binary in binaries.values()}))


if __name__ == "__main__":
    main()
