"""Validating a checkpoint, one layer at a time."""

import os
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from safeq.checkpoints.files import Files, locate
from safeq.checkpoints.tensors import Tensors
from safeq.errors import QuantStateError
from safeq.report import Finding, Report
from safeq.weights.fields import Reading
from safeq.weights.serialized import quantized_prefixes, read_state_dict


class Checkpoint:
    """A checkpoint's files, its tensors, and the key prefixes of its quantized layers."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.files: Files = locate(path)
        self.tensors = Tensors(self.files)
        config = self.files.config or {}
        settings = config.get("quantization_config")
        self.settings = settings if isinstance(settings, dict) else {}
        ours = self.settings.get("quant_method", "bitsandbytes") == "bitsandbytes"
        self.prefixes = quantized_prefixes(self.tensors) if ours else []
        self._widths = frozenset(_sizes(config))

    def read(self, prefix: str, layout: str | None = None) -> Reading:
        """Validate one layer. `layout` decides only where the data cannot."""
        try:
            return read_state_dict(self.tensors, prefix, likely_widths=self._widths)
        except QuantStateError as error:
            if layout is None or error.code != "tiled-layout":
                raise
        tensors: Any = self.tensors
        labelled = ChainMap({prefix + "weight_format": layout}, tensors)
        return read_state_dict(labelled, prefix, likely_widths=self._widths)

    def config_findings(self, kinds: set[str]) -> Iterator[Finding]:
        """What is wrong with the checkpoint as a whole, given the kinds of weight found in it."""
        if not self.prefixes:
            message = "The checkpoint holds no bitsandbytes weights."
            fix = "Name the checkpoint of the quantized base model."
            yield Finding("not-quantized", str(self.files.source), message, fix, "warning")
        if self.files.config is None:
            return
        flags = {"load_in_8bit" if kind == "int8" else "load_in_4bit" for kind in kinds}
        for flag in sorted(flags):
            if not self.settings.get(flag):
                message = f"The weights are quantized, but quantization_config does not set {flag}."
                fix = "Restore the config.json that was saved with these weights."
                yield Finding("config-mismatch", "config.json", message, fix)


def check_checkpoint(path: str | os.PathLike[str]) -> Report:
    """Report what stock transformers would load wrongly from a folder, a file or a Hub name.

    Needs no GPU. Raises `CheckpointError` if the checkpoint cannot be read.
    """
    checkpoint, report, kinds = Checkpoint(path), Report(), set[str]()
    for prefix in checkpoint.prefixes:
        name = prefix.removesuffix(".")
        try:
            reading = checkpoint.read(prefix)
        except QuantStateError as error:
            report.findings.append(Finding.from_error(error))
            continue
        kinds.add(reading.weight.format.kind)
        report.add_route(reading.weight.format.describe(), name)
        fix = "Run `safeq convert SRC DST`, and load DST."
        report.findings += [Finding(code, name, message, fix) for message, code in reading.repairs]
        del reading  # before the next layer is read
    report.findings += checkpoint.config_findings(kinds)
    return report


def _sizes(config: dict[str, Any]) -> Iterator[int]:
    """The widths that a config mentions, among which is every layer's number of inputs."""
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("config"):
            yield from _sizes(value)
        elif type(value) is int and key != "vocab_size" and "token" not in key:
            yield value
