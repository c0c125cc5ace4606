"""What may be looking at a call, and so decides whether kernels can run behind torch's back."""

import torch
from torch import Tensor

from safeq.ops.linear import PLAIN
from safeq.private import torch as private


def transformed() -> bool:
    """Under `torch.func` or forward-mode gradients, which follow only plain torch."""
    return not torch.compiler.is_compiling() and (
        private.transforms_active() or private.forward_ad_level() >= 0
    )


def watched(*tensors: Tensor | None) -> bool:
    """Whether a transform, a compiler, a mode or a tensor's class must see every operator."""
    if torch.compiler.is_compiling() or private.dispatch_modes() or private.jit_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN:
            return True
    return private.transforms_active() or private.forward_ad_level() >= 0
