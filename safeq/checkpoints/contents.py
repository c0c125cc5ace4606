"""One pass over a set of weights, which validates each layer and keeps only its shapes."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import torch

from safeq.checkpoints.files import Files, is_loaded, read_config
from safeq.checkpoints.tensors import Tensors
from safeq.errors import QuantStateError
from safeq.report import Finding
from safeq.weights.fields import Reading, Repair
from safeq.weights.format import Format
from safeq.weights.serialized import STATE_KEYS, quantized_prefixes, read_state_dict, stock_tensors

LAYER_KEYS = ("weight", *STATE_KEYS)
_VALUES_AT_ONCE = 1 << 22


class Contents:
    """`layout` is that of tiled int8 weights, where their data cannot tell."""

    def __init__(self, files: Files, layout: str | None = None) -> None:
        self.files, self.tensors, self._layout = files, Tensors(files), layout
        self.config = read_config(files.folder) if is_loaded(files) else None
        self._widths = frozenset(_sizes(self.config or {}))
        self.settings = quantization_settings(self.config or {})

        self.formats: dict[str, Format] = {}  # by key prefix, as are the repairs
        self.repairs: dict[str, list[Repair]] = {}
        self.damage: list[QuantStateError] = []
        self.findings: list[Finding] = []
        self.outline: dict[str, torch.Tensor] = {}  # after the repairs, on the meta device

        # Other methods keep bytes under the name "weight" too.
        ours = not self.settings or is_bitsandbytes(self.settings) or has_state(self.tensors)
        prefixes = quantized_prefixes(self.tensors) if ours else []
        for prefix in prefixes:
            self._add_layer(prefix)
        quantized = {prefix + key for prefix in prefixes for key in LAYER_KEYS}
        for key in self.tensors:
            if key not in quantized:
                self._add_dense(key, self.tensors[key])

    def read(self, prefix: str) -> Reading:
        try:
            return read_state_dict(self.tensors, prefix, likely_widths=self._widths)
        except QuantStateError as error:
            if self._layout is None or error.code != "tiled-layout":
                raise
        tensors: Any = self.tensors
        labelled = ChainMap({prefix + "weight_format": self._layout}, tensors)
        return read_state_dict(labelled, prefix, likely_widths=self._widths)

    def _add_layer(self, prefix: str) -> None:
        try:
            reading = self.read(prefix)
        except QuantStateError as error:
            self.damage.append(error.with_traceback(None))  # its frames hold the layer
            return
        self.formats[prefix], repairs = reading.weight.format, reading.repairs
        if isinstance(self.tensors.get(prefix + "weight_format"), str) and not repairs:
            repairs = [Repair("weight_format was a string, which transformers cannot load.")]
        if repairs:
            self.repairs[prefix] = repairs
        for key, tensor in stock_tensors(reading).items():
            self.outline[prefix + key] = tensor if ".quant_state." in key else tensor.to("meta")

    def _add_dense(self, key: str, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            return
        self.outline[key] = value.to("meta")
        if value.is_floating_point() and not _is_sound(key, value):
            message = "The tensor holds NaN or infinite values."
            fix = "Use an earlier checkpoint. float16 overflows easily; bfloat16 does not."
            self.findings.append(Finding("non-finite-weight", key, message, fix))


def has_state(tensors: Tensors) -> bool:
    return any(key.rpartition(".")[2].startswith(("SCB", "bitsandbytes__")) for key in tensors)


def quantization_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A composite model may keep them with its language model."""
    for place in config, *map(config.get, ("text_config", "decoder", "generator")):
        if isinstance(place, dict) and isinstance(place.get("quantization_config"), dict):
            return place["quantization_config"]
    return {}


def is_bitsandbytes(settings: dict[str, Any]) -> bool:
    flagged = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return bool(flagged) or settings.get("quant_method") == "bitsandbytes"


def _is_sound(key: str, tensor: torch.Tensor) -> bool:
    """Masks and clipping bounds may be infinite, but no weight or bias is."""
    learned = key.endswith("weight") or "lora_" in key or (tensor.ndim == 1 and "bias" in key)
    parts = (part.float() for part in tensor.reshape(-1).split(_VALUES_AT_ONCE))
    return not any((~part.isfinite() if learned else part.isnan()).any() for part in parts)


def _sizes(config: dict[str, Any]) -> Iterator[int]:
    """The widths that a config mentions, among which is every layer's number of inputs."""
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("config"):
            yield from _sizes(value)
        elif type(value) is int and key != "vocab_size" and "token" not in key:
            yield value
