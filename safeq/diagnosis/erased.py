"""Dense merges that stock quantization has rounded back to their base.

The quantized weights no longer show it. The merge's record does, or else the checkpoint's files.
Both may be stale, so either counts only if its codes are those of a layer in the model.
"""

import random
import statistics
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from safeq.diagnosis.saved_files import UNREADABLE, weight_files
from safeq.errors import QuantStateError
from safeq.merging.record import read_record
from safeq.nn.sums import Sum
from safeq.report import Finding
from safeq.weights import QuantizedWeight, grids, last_weight, quantized_layers
from safeq.weights.format import Kind
from safeq.weights.live import layer_shape, plain_torch
from safeq.weights.repairs import why_unread

_FIRST_LOOK, _CLOSER_LOOK = 8, 128  # weights that are sampled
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
        if kept is not None and kept < grids.ENOUGH:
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


def _by_record(model: Any, kind: Kind) -> float | None:
    base, kept, codes = read_record(model.config) or (None, None, b"")
    return kept if base == kind and _is_among(codes, _live_codes(model, kind)) else None


def _by_files(model: Any, kind: Kind) -> float | None:
    """For merges that others made, and for a load in the other 4-bit format."""
    quantizer = model.hf_quantizer
    ours = hasattr(quantizer, "saved_skips")  # `unpatch` changes its class, but leaves this
    if quantizer.pre_quantized or ours or not model.name_or_path:
        return None
    with suppress(*UNREADABLE):
        for paths in weight_files(model.name_or_path):
            if (kept := _share_left(model, _saved_weights(model, paths), kind)) is not None:
                return kept
    return None


def _share_left(model: Any, weights: list[Tensor], kind: Kind) -> float | None:
    if not any(grids.judge([weight], kind).decoded for weight in _spread(weights, _FIRST_LOOK)):
        return None
    verdicts = {weight: grids.judge([weight], kind) for weight in _spread(weights, _CLOSER_LOOK)}
    if not any(verdict.erased for verdict in verdicts.values()):
        return None
    live = _live_codes(model, kind)
    shares = [
        verdict.kept
        for weight, verdict in verdicts.items()
        if verdict != grids.UNCHANGED and _is_among(grids.leading_codes(weight, kind), live)
    ]
    return statistics.median(shares) if shares else None


def _saved_weights(model: Any, paths: list[Path]) -> list[Tensor]:
    """The mapped, unread tensors that have a quantized layer's shape."""
    layers = [layer for _, layer in quantized_layers(model)]
    transposed = any(getattr(layer, "source_cls", None) is Conv1D for layer in layers)
    shapes = {layer_shape(layer)[:: -1 if transposed else 1] for layer in layers}
    weights = []
    for path in paths:
        if path.suffix == ".bin":
            tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
            weights += [t for t in tensors.values() if getattr(t, "shape", None) in shapes]
            continue
        with safe_open(path, "pt") as file:
            keys = [
                key
                for key in file.offset_keys()
                if tuple(file.get_slice(key).get_shape()) in shapes
            ]
            weights += [file.get_tensor(key) for key in keys]
    return [w.T if transposed else w for w in weights if w.is_floating_point()]


def _spread(weights: list[Tensor], count: int) -> list[Tensor]:
    """By a seeded draw: an even step could meet the same projection in every block."""
    return random.Random(0).sample(weights, min(count, len(weights)))


def _live_codes(model: nn.Module, kind: Kind) -> list[bytes]:
    found = []
    for _, layer in quantized_layers(model):
        if not (why_unread(layer) or layer.weight.is_meta):
            with suppress(QuantStateError):  # another finding reports it
                weight = last_weight(layer) or QuantizedWeight.from_layer(layer)
                _, values = next(Sum(weight).parts(sample=True))
                found.append(grids.leading_codes(values, kind))
    return found


def _is_among(codes: bytes, live: list[bytes]) -> bool:
    varied = len(set(codes)) > 2  # as a block of zeros is not
    return varied and any(
        sum(map(int.__eq__, codes, other)) >= _SAME * len(codes) for other in live
    )
