"""The lengths for which graphs are captured."""

STEP = 64


def training_length(length: int) -> int:
    """Multiples of 64 up to 1,024, then eight to each doubling: padding is paid for in full."""
    return _round_up(length, per_doubling=8)


def cache_length(length: int) -> int:
    """Multiples of 64 up to 512, then four to each doubling: only attention reads the padding."""
    return _round_up(length, per_doubling=4)


def _round_up(length: int, per_doubling: int) -> int:
    step = max(STEP, (1 << (length - 1).bit_length()) // 2 // per_doubling)
    return -(-length // step) * step
