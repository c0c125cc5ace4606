"""Which of a base's weights the adapter met quantized, and in which format."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from safeq.checkpoints.contents import Contents
from safeq.checkpoints.merging.base import Base
from safeq.checkpoints.merging.refusal import refusing
from safeq.errors import CheckpointError
from safeq.experts import interface
from safeq.experts.packing import quantize_dense
from safeq.loading.quantizer import Int8Quantizer, Quantizer
from safeq.loading.settings import prepare_arguments
from safeq.weights import QuantizedWeight


class Quantization:
    """A quantized base's own, or for a dense one what `safeq.load` would make of `trained_on`."""

    def __init__(self, base: Base, trained_on: str | None, skip: Sequence[str]) -> None:
        self.names: set[str] = base.packed
        self.dtype: torch.dtype = base.model.config.dtype
        self.settings: Any = None
        self.trained_on = trained_on or ""
        self.kind: Any = self.trained_on.removesuffix("-double")
        self.double = self.kind != self.trained_on
        if base.packed:
            self.settings = _saved_settings(base)
        elif trained_on:
            self.settings = _settings(self.kind, self.double, self.dtype)
            self.names = _chosen(base, self.settings, skip)

    def apply(self, matrices: Any, shape: Sequence[int]) -> QuantizedWeight:
        """`matrices` are [outputs, inputs], or a stack's as they are stored."""
        return quantize_dense(matrices, shape, self.kind, self.double, self.dtype)


def require_agreement(
    contents: Contents, trained_on: str | None, skip: Sequence[str], quantized: bool
) -> None:
    """The options against the base's files."""
    folder = contents.files.folder
    saved = {f.kind + "-double" * bool(f.nested_blocksize) for f in contents.formats.values()}
    if saved and (skip or (trained_on and saved != {trained_on})):
        raise CheckpointError(
            f"{folder} is quantized already, as {' and '.join(sorted(saved))}. Leave out "
            "--trained-on and --skip, or name the dense base."
        )
    if not (saved or trained_on) and (quantized or skip):
        raise CheckpointError(
            f"{folder} is dense, so {'--quantized' if quantized else '--skip'} needs --trained-on: "
            "the quantization that the adapter was trained on."
        )


def _settings(kind: str, double: bool, dtype: torch.dtype) -> BitsAndBytesConfig:
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=dtype,
    )


def _saved_settings(base: Base) -> BitsAndBytesConfig:
    if base.contents.settings:
        return BitsAndBytesConfig.from_dict(base.contents.settings)
    form = next(iter(base.contents.formats.values()))  # `replace_parameter_4bit` leaves none
    return _settings(form.kind, bool(form.nested_blocksize), base.model.config.dtype)


def _chosen(base: Base, settings: BitsAndBytesConfig, skip: Sequence[str]) -> set[str]:
    """The parameters that `safeq.load` would quantize."""
    model, files = copy.deepcopy(base.model), base.contents.files
    settings = copy.copy(settings)
    settings.llm_int8_skip_modules = list(skip)
    if settings.load_in_8bit:  # experts have no int8 format, so they were dense in training
        experts = [name for name, m in model.named_modules() if interface.is_supported(m)]
        settings.llm_int8_skip_modules += [rf"{re.escape(name)}(?=\.|$)" for name in experts]
    with refusing():
        arguments = prepare_arguments(files.folder, type(model), settings, {"config": model.config})
        cls = Int8Quantizer if settings.load_in_8bit else Quantizer
        chooser = cls(arguments["quantization_config"], pre_quantized=False)
        chooser.preprocess_model(model, checkpoint_files=list(map(str, files.shards)))
    return {*chooser.stacks, *(f"{name}.weight" for name in chooser.layers)} & base.sources.keys()
