"""What undoes the replacement of quantized weights, without a second model in memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import IO

import numpy as np
import torch
from torch import Tensor

from safeq.weights import QuantizedWeight

_PIECE = 1 << 22  # bytes that are compared at once


def note(
    file: IO[bytes], old: QuantizedWeight, new: QuantizedWeight
) -> Callable[[], QuantizedWeight]:
    """Append the bytes that `new` has changed to `file`. The result rebuilds `old` from `new`.

    A fine-tune changes a few bytes in a hundred, so this takes about a fifth of the weight's size.
    """
    start, tables = file.seek(0, 2), old.tables
    try:
        for before, after in zip(_pieces(old), _pieces(new), strict=True):
            changed = before != after
            np.save(file, np.packbits(changed.cpu().numpy()))
            np.save(file, before[changed].cpu().numpy())
    except OSError as error:
        raise OSError(
            f"Cannot write the temporary file that would undo a failed merge: {error}. Nothing has "
            "changed. Set TMPDIR to a folder with more room."
        ) from error

    def rebuild() -> QuantizedWeight:
        file.seek(start)
        weight = replace(new, data=new.data.clone(), scales=new.scales.clone(), tables=tables)
        for piece in _pieces(weight):
            changed = torch.from_numpy(np.unpackbits(np.load(file), count=len(piece))).bool()
            piece[changed.to(piece.device)] = torch.from_numpy(np.load(file)).to(piece.device)
        return weight

    return rebuild


def _pieces(weight: QuantizedWeight) -> list[Tensor]:
    return [
        part for t in (weight.data, weight.scales) for part in t.view(torch.uint8).split(_PIECE)
    ]
