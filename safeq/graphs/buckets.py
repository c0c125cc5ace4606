"""The lengths for which graphs are captured."""

STEP = 64


def training_length(length: int) -> int:
    """About every 64 up to 1,024, then eight to each doubling: padding is paid for in full."""
    bucket = _round_up(length, per_doubling=8)
    if bucket % 128 != 64 or length == bucket:
        return bucket
    # At odd multiples of 64, cuDNN's masked attention gives NaN gradients for a query whose scores
    # are all very low (torch 2.11 to 2.13 on Hopper). Left padding and Qwen2.5 both have those.
    return bucket - 8 if length <= bucket - 8 else bucket + 64


def cache_length(length: int) -> int:
    """Multiples of 64 up to 512, then four to each doubling: only attention reads the padding."""
    return _round_up(length, per_doubling=4)


def _round_up(length: int, per_doubling: int) -> int:
    step = max(STEP, (1 << (length - 1).bit_length()) // 2 // per_doubling)
    return -(-length // step) * step
