"""Rounding sizes."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def log2_or_minus_one(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def row_bucket(rows: int) -> int:
    """Rounds up, so that few plans are remembered however many lengths there are."""
    if rows <= 8:
        return rows
    return (rows + 7) & -8 if rows <= 1024 else (rows + 1023) & -1024
