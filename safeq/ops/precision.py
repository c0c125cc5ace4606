"""peft's and bitsandbytes' dtype rules."""

import torch

from safeq.backends.specs import Math

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def dtypes_of(
    x: torch.dtype, compute: torch.dtype | None, adapter: torch.dtype | None, device_type: str
) -> tuple[Math, torch.dtype]:
    """What to multiply in, and the result's dtype. `adapter` is A's and B's, if there are any."""
    if torch.is_autocast_enabled(device_type):
        autocast = torch.get_autocast_dtype(device_type)
        # peft casts the adapter's term to the base's dtype unless CUDA's autocast is on.
        promotes = adapter is not None and x != autocast and torch.is_autocast_enabled()
        return Math(autocast, autocast, autocast, autocast), torch.float32 if promotes else x
    compute = compute or x
    # Only adapters that are float16 themselves pass through it: others' gradients would underflow.
    narrow = compute == torch.float16 and adapter not in (None, torch.float16)
    return Math(compute, compute, compute, torch.float32 if narrow else compute), x
