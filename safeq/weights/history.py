"""Damage that only a layer's past reveals: bytes and scales that no longer belong together."""

import statistics

import torch

from safeq.weights.faults import fault
from safeq.weights.fields import Sample
from safeq.weights.signatures import Signature
from safeq.weights.stock import as_words


def checksum(data: torch.Tensor) -> int:
    """The wrapping sum of flat bytes, eight at a time."""
    return int(as_words(data, torch.int64).sum())


def refuse_mismatch(before: Sample, now: Sample, then: Signature | None, signed: Signature) -> None:
    """Raise if the bytes have changed without their scales, or the scales without their bytes.

    `then` is the signature that went with `before`, or None if a move or a copy lies in between.
    Scales that were edited in place, or all multiplied by one factor, are taken as meant.
    """
    same_address = then is None or then[0][0] == signed[0][0]
    same_bytes = then is None or then[0][:2] == signed[0][:2]
    same_scales = (then is None or then[1] == signed[1]) and before.scales == now.scales
    scales_edited = then is not None and then[1][0] == signed[1][0] and then[1][1] != signed[1][1]
    kept = sum(old == new for old, new in zip(before.data, now.data, strict=False))

    if same_bytes and before.data == now.data and not scales_edited:  # noqa: SIM102
        if not _proportional(before.scales, now.scales):
            found = "unrelated scales beside the same bytes, as from another layer"
            raise fault("foreign-state", "scales", "those the bytes were quantized with", found)
    if 2 * kept < len(before.data):
        if same_scales:
            found = "unrelated bytes beside the same scales, as from another layer"
            raise fault("foreign-state", "weight", "the bytes that the scales belong to", found)
        # A state dict holds the offset as text, so copying into its tensors leaves the old one.
        if same_address and now.offset and before.offset == now.offset:
            found = "the old one beside new bytes, as from another layer"
            raise fault("foreign-state", "nested_offset", "that of the new scales", found)
    elif same_scales and same_address and before.checksum not in (None, now.checksum):
        found = "some changed beside the same scales, as by a moving average of all parameters"
        raise fault("edited-in-place", "weight", "the packed bytes as quantized", found)


def _proportional(before: list[float], now: list[float]) -> bool:
    """Whether most scales are unchanged, but for rounding and one common factor."""
    ratios = [new / old for old, new in zip(before, now, strict=False) if old]
    if not ratios:
        return True
    factor = statistics.median(ratios)
    return 2 * sum(abs(ratio - factor) <= 0.02 * abs(factor) for ratio in ratios) >= len(ratios)
