"""One copy of a 4-bit weight's codebooks and second-level scales, for kernels and bitsandbytes.

Kernels read them as one tensor, and bitsandbytes as four. An edit through `.data` or under
`inference_mode` leaves no mark by which a second copy could be kept current, so a patched layer's
four tensors are views of the one.
"""

from itertools import pairwise
from typing import Any

import torch

from safeq.weights.format import SCALE_CODEBOOK_AT, SCALE_OFFSET_AT, SCALE_SCALES_AT

_ALIGNMENT = 16  # bytes, for the kernels' vector loads


def joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """The flat float32 parts as one tensor: a view if they already lie end to end, else a copy."""
    first, length = parts[0], sum(map(len, parts))
    adjacent = all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts))
    room = first.untyped_storage().nbytes() // first.itemsize - first.storage_offset()
    if adjacent and length <= room and not first.data_ptr() % _ALIGNMENT:
        return first.as_strided((length,), (1,))
    return torch.cat(parts)


def share_tables(state: Any, tables: torch.Tensor) -> None:
    """Make a sound `QuantState`'s tensors views of `tables`, which holds the same values."""
    for owner, name, place in _places(state):
        # Rebinding changes the signature of every layer with this state, so do it only once.
        if getattr(owner, name).data_ptr() != tables[place].data_ptr():
            setattr(owner, name, tables[place].data)


def unshare_tables(state: Any) -> None:
    """Give each tensor its own memory again: safetensors refuses to save parts of a storage."""
    for owner, name, _ in _places(state):
        if isinstance(tensor := getattr(owner, name, None), torch.Tensor):
            setattr(owner, name, tensor.clone())


def _places(state: Any) -> list[tuple[Any, str, slice | int]]:
    places: list[tuple[Any, str, slice | int]] = [(state, "code", slice(SCALE_CODEBOOK_AT))]
    if (second := getattr(state, "state2", None)) is not None:
        places += [
            (second, "code", slice(SCALE_CODEBOOK_AT, SCALE_OFFSET_AT)),
            (state, "offset", SCALE_OFFSET_AT),
            (second, "absmax", slice(SCALE_SCALES_AT, None)),
        ]
    return places
