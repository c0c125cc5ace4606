"""Finding the distinct tokens of a batch, on the host.

Two positions are one token if their rows agree up to there in ids, positions and padding.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Tokens:
    """The distinct tokens in the order in which they are computed.

    First come the real ones, row by row. A row adds those after the prefix that it shares, so they
    are the end of its path. Then come the padded positions that are computed, and last the filler,
    which stands for all other padding. It has the batch's highest position id, by which RoPE may
    choose its frequencies.
    """

    def __init__(self, real: Array, ids: Array | None, positions: Array, wanted: Array) -> None:
        """Without `ids` nothing is shared. `positions` is [planes, batch, length]."""
        batch, length = real.shape
        flat = np.arange(batch * length).reshape(batch, length)
        self.real, self.source = real, np.empty_like(flat)
        self.own: list[int] = []  # for each row that adds tokens, how many
        self.paths: list[Array] = []  # and all of its tokens
        kept, count, previous = [], 0, 0
        for row, shared in _by_prefix(real, ids, positions):
            added = flat[row, shared:][real[row, shared:]]
            self.source[row, :shared] = self.source[previous, :shared]
            self.source.flat[added] = np.arange(count, count + len(added))
            if len(added):
                self.own.append(len(added))
                self.paths.append(self.source[row][real[row]])
            kept.append(added)
            count, previous = count + len(added), row

        padding = flat[wanted & ~real]
        self.kept: Array = np.concatenate([*kept, padding, [positions.max(0).argmax()]])
        self.source[~real] = len(self.kept) - 1
        self.source.flat[padding] = count + np.arange(len(padding))
        self.has_equal_rows = len(self.own) < real.any(1).sum()
        self.computes_padding = len(padding) > 0
        # Padding before a row's first token sees no key. Later padding sees a part of a path.
        self.padding_sees_keys = bool((real.cumsum(1).flat[padding] > 0).any())
        self.has_holes = bool(((real[:, 1:] & ~real[:, :-1]).sum(1) + real[:, 0] > 1).any())

    def __len__(self) -> int:
        return len(self.kept)

    def reverse(self) -> None:
        """Give every token other neighbours. The filler stays last, and there are no paths."""
        last = len(self) - 1
        self.kept[:last] = self.kept[:last][::-1].copy()
        self.source = np.where(self.source == last, last, last - 1 - self.source)
        self.own, self.paths = [], []


def _by_prefix(real: Array, ids: Array | None, positions: Array) -> list[tuple[int, int]]:
    """The rows in sorted order, each with the length that it shares with the one before.

    In that order no earlier row shares more with it, so no other pairs need comparing.
    """
    batch, length = real.shape
    if ids is None:
        return [(row, 0) for row in range(batch)]
    marks = np.stack([real, ids, *positions], -1) * real[..., None]
    order = sorted(range(batch), key=lambda row: marks[row].tobytes())
    differs = (marks[order[1:]] != marks[order[:-1]]).any(-1)
    shared = np.where(differs.any(1), differs.argmax(1), length)
    return list(zip(order, [0, *shared.tolist()], strict=True))
