"""One pass over a set of weights, which validates each layer and keeps only its shapes."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import torch

from safeq.checkpoints.files import Files, Tensors, is_loaded, read_config
from safeq.configs import is_bitsandbytes, saved_quantization
from safeq.errors import QuantStateError
from safeq.experts.interface import STACK_NAMES
from safeq.loading.encodings import Encoding, Fp8, Packed, encoding_of
from safeq.report import Finding
from safeq.weights import is_finite
from safeq.weights.bnb.checks import Reading, Repair, Sample, naming
from safeq.weights.bnb.stacks import STATE_SUFFIXES, as_layer_keys, as_stack_keys
from safeq.weights.bnb.state_dict import (
    STATE_KEYS,
    has_state,
    is_metadata_key,
    quantized_prefixes,
    read_state_dict,
    shape_in_metadata,
    stock_tensors,
)
from safeq.weights.format import Format

_VALUES_AT_ONCE = 1 << 22


class Contents:
    """`layout` is that of tiled int8 weights, where their data cannot tell.

    Without `scan` the dense values are not read: the caller does that, with `non_finite`.
    """

    def __init__(self, files: Files, layout: str | None = None, scan: bool = True) -> None:
        self.files, self.tensors, self._layout = files, Tensors(files), layout
        self.config = read_config(files.folder) if is_loaded(files) else None
        self._widths = frozenset(_sizes(self.config or {}))
        self.settings = saved_quantization(self.config or {})

        self.formats: dict[str, Format] = {}  # by key prefix, as are the repairs
        self.repairs: dict[str, list[Repair]] = {}
        self.damage: list[QuantStateError] = []
        self.findings: list[Finding] = []
        self.outline: dict[str, torch.Tensor] = {}  # after the repairs, on the meta device

        self.encoding: Encoding | None = None  # if the model is published in MXFP4, int4 or FP8
        self.unsupported: str | None = None  # why safeq cannot read such a checkpoint
        # For each prefix in MXFP4 or int4, the key and the shape that its dense form would have.
        self.published: dict[str, tuple[str, tuple[int, ...]]] = {}
        self.scaled: set[str] = set()  # the keys in FP8, which `dense` reads

        # Other methods keep bytes under the name "weight" too.
        ours = not self.settings or is_bitsandbytes(self.settings) or has_state(self.tensors)
        prefixes = quantized_prefixes(self.tensors) if ours else []
        self.stacks = dict.fromkeys(_stack_prefixes(self.tensors) if ours else ())
        prefixes += self.stacks
        for prefix in prefixes:
            self._add_layer(prefix)
        quantized = {key for prefix in prefixes for key in self.keys_of(prefix)}
        quantized.update(self._add_published(scan))
        for key in self.tensors:
            if key not in quantized:
                self._add_dense(key, self.tensors[key], scan)

    def keys_of(self, prefix: str) -> list[str]:
        """Every key that a layer or a stack may have in `outline`. The first is its weight's."""
        if prefix in self.published:
            return [self.published[prefix][0]]
        if prefix in self.stacks:
            return [prefix.removesuffix(".") + suffix for suffix in ("", *STATE_SUFFIXES)]
        return [prefix + key for key in ("weight", *STATE_KEYS)]

    def repaired(self, prefix: str) -> dict[str, torch.Tensor]:
        return self._as_saved(prefix, self.read(prefix))

    def dense(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        """A tensor that is not packed. One in FP8 is dequantized to `dtype`; others keep theirs."""
        if key not in self.scaled:
            return self.tensors[key]
        assert isinstance(self.encoding, Fp8)
        with naming(key.removesuffix(".weight")):
            return self.encoding.read(self.tensors, key, dtype)

    def dense_outline(self) -> dict[str, torch.Tensor]:
        """The outline as it would be without quantization."""
        outline = dict(self.outline)
        for prefix in self.formats:
            weight, *state = self.keys_of(prefix)
            outline[weight] = torch.empty(self.shape_of(prefix), device="meta")
            for key in state:
                outline.pop(key, None)
        return outline

    def shape_of(self, prefix: str) -> Any:
        if prefix in self.published:
            return self.published[prefix][1]
        if prefix not in self.stacks:
            return self.formats[prefix].out_features, self.formats[prefix].in_features
        key = next(k for k in self.keys_of(prefix) if is_metadata_key(k) and k in self.tensors)
        return shape_in_metadata(self.tensors[key])

    def _as_saved(self, prefix: str, reading: Reading) -> dict[str, torch.Tensor]:
        if isinstance(self.encoding, Packed) and prefix in self.published:
            return self.encoding.write(reading.weight, *self.published[prefix])
        tensors = stock_tensors(reading)
        if prefix in self.stacks:
            return as_stack_keys(tensors, prefix.removesuffix("."), self.shape_of(prefix))
        return {prefix + key: tensor for key, tensor in tensors.items()}

    def read(self, prefix: str) -> Reading:
        if isinstance(self.encoding, Packed) and prefix in self.published:
            weight, _ = self.encoding.read(self.tensors, self.published[prefix][0])
            return Reading(weight, Sample([], []))
        if prefix in self.stacks:
            return read_state_dict(as_layer_keys(self.tensors, prefix.removesuffix(".")), prefix)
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
        for key, tensor in self._as_saved(prefix, reading).items():
            self.outline[key] = tensor if is_metadata_key(key) else tensor.to("meta")

    def _add_published(self, scan: bool) -> list[str]:
        """Returns the keys that it has dealt with."""
        try:
            encoding = self.encoding = encoding_of(self.settings)
        except ValueError as error:
            encoding, self.unsupported = None, str(error)
        if encoding is None:
            return []
        parameters = encoding.parameters(self.tensors)
        for key in parameters:
            name = key.removesuffix(".weight")
            try:
                with naming(name):
                    if isinstance(encoding, Packed):
                        weight, shape = encoding.read(self.tensors, key)
                        self.published[f"{name}."] = key, shape
                        self.formats[f"{name}."] = weight.format
                    elif isinstance(encoding, Fp8):
                        values, *_ = encoding.validated(self.tensors, key)
                        self._add_dense(key, values, scan)
                        self.outline[key] = self.outline[key].bfloat16()
                        self.scaled.add(key)
            except QuantStateError as error:
                self.damage.append(error.with_traceback(None))
        return [
            own for key in parameters for own in (*encoding.keys_of(key), *encoding.unread(key))
        ]

    def _add_dense(self, key: str, value: Any, scan: bool) -> None:
        if not isinstance(value, torch.Tensor):
            return
        self.outline[key] = value.to("meta")
        self.findings += non_finite(key, value) if scan else ()


def _stack_prefixes(tensors: Tensors) -> Iterator[str]:
    """A stack of experts is saved under its parameter's name, with no ".weight" after it."""
    for key in tensors:
        for suffix in ("", *STATE_SUFFIXES):
            name = key.removesuffix(suffix)
            if name.rpartition(".")[2] in STACK_NAMES and (
                name != key or getattr(tensors[key], "dtype", None) == torch.uint8
            ):
                yield f"{name}."
                break


def non_finite(key: str, tensor: torch.Tensor) -> Iterator[Finding]:
    if tensor.is_floating_point() and not _is_valid(key, tensor):
        message = "The tensor holds NaN or infinite values."
        fix = "Use an earlier checkpoint. float16 overflows easily; bfloat16 does not."
        yield Finding("non-finite-weight", key, message, fix)


def _is_valid(key: str, tensor: torch.Tensor) -> bool:
    """Masks and clipping bounds may be infinite, but no weight or bias is."""
    if is_finite(tensor):
        return True
    learned = key.endswith("weight") or "lora_" in key or (tensor.ndim == 1 and "bias" in key)
    parts = tensor.reshape(-1).split(_VALUES_AT_ONCE)
    return not (learned or any(part.float().isnan().any() for part in parts))


def _sizes(config: dict[str, Any]) -> Iterator[int]:
    """The widths that a config mentions, among which is every layer's number of inputs."""
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("config"):
            yield from _sizes(value)
        elif type(value) is int and key != "vocab_size" and "token" not in key:
            yield value
