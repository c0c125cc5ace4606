"""torch's private names. Most are C functions, which cost a layer's call next to nothing."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from safeq.private import look_up

_PLAIN_OPERATIONS = "Layers dequantize and multiply in plain torch, which is slower."

transforms_active: Callable[[], bool] = look_up(
    "torch._C", "_are_functorch_transforms_active", instead=lambda: True, without=_PLAIN_OPERATIONS
)
is_batched_gradient: Callable[[Tensor], bool] = look_up(
    "torch._C._functorch",
    "is_legacy_batchedtensor",
    instead=lambda tensor: True,
    without="Gradients are computed in plain torch, which is slower.",
)
# Forward-mode gradients are on from level 0.
forward_ad_level: Callable[[], int] = partial(
    getattr, torch.autograd.forward_ad, "_current_level", 0
)
look_up("torch.autograd.forward_ad", "_current_level", instead=0, without=_PLAIN_OPERATIONS)

dispatch_modes: Callable[[], int] = look_up(
    "torch._C",
    "_len_torch_dispatch_stack",
    instead=lambda: 1,
    without="Layers run as registered operators, which takes 40 µs a call.",
)
jit_tracing: Callable[[], bool] = look_up(
    "torch._C", "_is_tracing", instead=torch.jit.is_tracing, without="Each call is a little slower."
)


def stream_handle(index: int) -> Callable[[], int]:
    """Gives the current stream of a CUDA device, as torch's own compiled code gets it."""
    raw = look_up(
        "torch._C",
        "_cuda_getCurrentRawStream",
        instead=lambda index: torch.cuda.current_stream(index).cuda_stream,
        without="Each launch takes 3 µs longer.",
    )
    return partial(raw, index)


# x times int8 rows with one scale each, on a CPU.
int8_product: Callable[[Tensor, Tensor, Tensor], Tensor] | None = look_up(
    "torch",
    "_weight_int8pack_mm",
    instead=None,
    without="Without safeq's CPU kernels, int8 layers are slower for a few rows.",
)
