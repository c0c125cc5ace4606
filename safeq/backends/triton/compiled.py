"""Launching a Triton kernel without paying for its dispatch each time."""

from typing import Any

import torch

from safeq.backends.profile import stream_of


class Compiled:
    """One specialization of a kernel, whose trailing arguments are fixed.

    Callers keep the other arguments' dtypes and alignment the same, and the kernels do not
    specialize on the integers among them. So the first launch's binary serves all later ones.
    """

    def __init__(
        self, kernel: Any, device: torch.device, *fixed: Any, warps: int, stages: int = 1,
        **options: Any,
    ) -> None:  # fmt: skip
        self.kernel, self.stream, self.fixed = kernel, stream_of(device), fixed
        # Fused multiply-adds would change the last bit of nested scales.
        self.options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        self.options |= options
        self.binary: Any = None

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        binary = self.binary
        if binary is None:  # the interpreter never has one
            self.binary = self.kernel[grid](*arguments, *self.fixed, **self.options)
        else:
            stream, no_hooks = self.stream(), (None, None, None)
            binary.run(
                *grid,
                stream,
                binary.function,
                binary.packed_metadata,
                *no_hooks,
                *arguments,
                *self.fixed,
            )
