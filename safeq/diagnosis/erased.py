"""Dense merges that stock quantization has rounded back to their base.

The quantized weights no longer show it. The merge's record does, or else the checkpoint's files.
Both may be stale, so either counts only if its codes are those of a layer in the model.
"""

import functools
import random
import statistics
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from safeq import ops
from safeq.diagnosis.saved_files import UNREADABLE, SavedFiles, saved_tensors, weight_files
from safeq.errors import QuantStateError
from safeq.report import Finding
from safeq.weights import QuantizedWeight, last_weight, quantize, quantized_layers, slices
from safeq.weights.bnb.layers import layer_shape, plain_torch
from safeq.weights.bnb.repair import why_unread
from safeq.weights.format import Kind

RECORD = "safeq_dense_merge"  # the config's key for what a dense merge notes
_FIRST_LOOK, _CLOSER_LOOK = 8, 128  # weights that are sampled
_LEADING_VALUES = 1 << 13
_SAME = 0.9  # the share of codes that must agree: a cast or another device flips a few


def find_erased_merges(model: nn.Module) -> Iterator[Finding]:
    for name, part in model.named_modules():
        settings = getattr(vars(part).get("hf_quantizer"), "quantization_config", None)
        if not isinstance(settings, BitsAndBytesConfig):
            continue
        kind: Any = "int8" if settings.load_in_8bit else settings.bnb_4bit_quant_type
        with plain_torch():
            kept = _by_record(part, kind)
            kept = _by_files(part, kind) if kept is None else kept
        if kept is not None and kept < quantize.ENOUGH:
            state = "is gone" if kept < 0.5 else "is weakened"
            message = (
                f"The fine-tune {state}: about {max(kept, 0):.0%} of it is left. The checkpoint is "
                "a dense merge of an adapter into a quantized base, and quantizing it again has "
                "rounded its weights back to that base's."
            )
            fix = (
                "Load the dense merge with safeq.load, whose rounding keeps the adapter, or merge "
                "again with safeq.merge(model, quantized=True)."
            )
            yield Finding("erased-merge", name, message, fix)


def read_record(config: Any) -> tuple[str, float, bytes] | None:
    """The base's format, the share kept and the codes; None if there is no readable record."""
    entry: Any = getattr(config, RECORD, None)
    try:
        return entry["base"], float(entry["kept_by_nearest"]), bytes.fromhex(entry["codes"])
    except (KeyError, TypeError, ValueError):
        return None


def _by_record(model: Any, kind: Kind) -> float | None:
    base, kept, codes = read_record(model.config) or (None, None, b"")
    return kept if base == kind and _is_among(codes, _live_codes(model, kind)) else None


def _by_files(model: Any, kind: Kind) -> float | None:
    """For merges that others made, and for a load in the other 4-bit format."""
    quantizer = model.hf_quantizer
    ours = hasattr(quantizer, "saved_skips")  # `unpatch` changes its class, but leaves this
    if quantizer.pre_quantized or ours or not model.name_or_path:
        return None
    layers = [layer for _, layer in quantized_layers(model)]
    transposed = any(getattr(layer, "source_cls", None) is Conv1D for layer in layers)
    shapes = frozenset(layer_shape(layer)[:: -1 if transposed else 1] for layer in layers)
    with suppress(*UNREADABLE):
        for files in weight_files(model.name_or_path):
            merged = _merged_weights(files, shapes, transposed, kind)
            live = _live_codes(model, kind) if merged else []
            if shares := [kept for kept, codes in merged if _is_among(codes, live)]:
                return statistics.median(shares)
    return None


@functools.lru_cache(16)
def _merged_weights(
    files: SavedFiles, shapes: frozenset[tuple[int, ...]], transposed: bool, kind: Kind
) -> list[tuple[float, bytes]]:
    """The share kept and the leading codes of sampled weights, if the files hold a weak merge."""
    saved = saved_tensors(files, shapes)
    weights = [w.T if transposed else w for w in saved if w.is_floating_point()]
    if not any(
        quantize.grid_fit([weight], kind).dequantized for weight in _spread(weights, _FIRST_LOOK)
    ):
        return []
    fits = {weight: quantize.grid_fit([weight], kind) for weight in _spread(weights, _CLOSER_LOOK)}
    if not any(fit.erased for fit in fits.values()):
        return []
    return [
        (fit.kept, quantize.leading_codes(weight, kind))
        for weight, fit in fits.items()
        if fit != quantize.UNCHANGED
    ]


def _spread(weights: list[Tensor], count: int) -> list[Tensor]:
    """By a seeded draw: an even step could meet the same projection in every block."""
    return random.Random(0).sample(weights, min(count, len(weights)))


def _live_codes(model: nn.Module, kind: Kind) -> list[bytes]:
    found = []
    for _, layer in quantized_layers(model):
        if not (why_unread(layer) or layer.weight.is_meta):
            with suppress(QuantStateError):  # another finding reports it
                weight = last_weight(layer) or QuantizedWeight.from_layer(layer)
                values = ops.dequantize(next(slices(weight, _LEADING_VALUES)), torch.float32)
                found.append(quantize.leading_codes(values, kind))
    return found


def _is_among(codes: bytes, live: list[bytes]) -> bool:
    varied = len(set(codes)) > 2  # as a block of zeros is not
    return varied and any(
        sum(map(int.__eq__, codes, other)) >= _SAME * len(codes) for other in live
    )
