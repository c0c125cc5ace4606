"""How the base was loaded for training: its config, and which weights were quantized, and how.

The command's options tell it, and so does the config that some trainers save beside the adapter.
"""

import copy
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.quantizers import AutoHfQuantizer

from safeq.checkpoints.contents import Contents
from safeq.checkpoints.files import read_config
from safeq.configs import saved_quantization
from safeq.diagnosis.erased import RECORD
from safeq.errors import CheckpointError
from safeq.experts import interface
from safeq.loading import dry_run
from safeq.loading.dry_run import LoadFailure
from safeq.loading.quantizer import Int8Quantizer, Quantizer
from safeq.loading.settings import prepare_arguments
from safeq.merging.offline.base import Base
from safeq.merging.offline.refusal import refusal, refusing
from safeq.ops.checks import FLOATS
from safeq.weights import QuantizedWeight, quantize_dense, quantize_nearest, quantized_layers
from safeq.weights.snapshot import configs_within

_NOT_TAKEN = {
    # The merge derives these from the tensors and from its options.
    *("architectures", "dtype", "quantization_config", "tie_word_embeddings", "vocab_size", RECORD),
    # These describe a file.
    *("auto_map", "transformers_version", "transformers_weights"),
    # Training sets these for its own needs, and they would slow or break generation.
    *("gradient_checkpointing", "output_router_logits", "use_cache"),
    *("output_attentions", "output_hidden_states"),
}


@dataclass(frozen=True)
class Training:
    """How a dense base was loaded for training, as the command's options tell it."""

    format: str | None = None  # such as "nf4-double"; None if it was loaded as it is saved
    skip: Sequence[str] = ()
    dtype: torch.dtype | None = None  # None stands for the loader's default
    stock: bool = False  # by `from_pretrained`, and not by `safeq.load`

    def require_agreement(self, contents: Contents, quantized: bool) -> None:
        """The options against the base's files."""
        folder = contents.files.folder
        saved = {f.kind + "-double" * bool(f.nested_blocksize) for f in contents.formats.values()}
        details = {"--skip": self.skip, "--trained-in": self.dtype, "--stock": self.stock}
        given = [option for option, value in details.items() if value]
        if contents.published:  # a BitsAndBytesConfig may have quantized the other layers
            if self.stock or self.format == "int8" or (given and not self.format):
                raise CheckpointError(
                    f"{folder} is in 4 bits already. Leave out {' and '.join(given) or 'int8'}: "
                    "only safeq.load trains on it, and --trained-on names the 4-bit format that a "
                    "BitsAndBytesConfig gave the other layers."
                )
        elif saved and (given or (self.format and saved != {self.format})):
            raise CheckpointError(
                f"{folder} is quantized already, as {' and '.join(sorted(saved))}. Leave out "
                f"{' and '.join(['--trained-on', *given])}, or name the dense base."
            )
        if not (saved or self.format) and (quantized or given):
            state = "in FP8" if contents.scaled else "dense"
            raise CheckpointError(
                f"{folder} is {state}, so {'--quantized' if quantized else given[0]} needs "
                "--trained-on: the quantization that the adapter was trained on."
            )

    def as_loaded(self, config: Any, contents: Contents) -> Any:
        """The config with the dtype that the loader cast the files to, before it quantized them."""
        # `safeq.load` chooses the dtype only along with its default format.
        default = self.format == "nf4-double" and not (self.stock or contents.formats)
        dtype = self.dtype or (torch.bfloat16 if default else None)
        if dtype is None:
            return config
        config = copy.deepcopy(config)
        for part in config, *configs_within(config):
            part.dtype = dtype
        return config


class Quantization:
    """A quantized base's own, or for a dense one what training's loader made of it."""

    def __init__(self, base: Base, training: Training) -> None:
        self.names: set[str] = base.packed
        self.dtype: torch.dtype = base.model.config.dtype
        self.settings: Any = None
        self.trained_on, self.stock = training.format or "", training.stock
        self.kind: Any = self.trained_on.removesuffix("-double")
        self.double = self.kind != self.trained_on
        self.chosen: set[str] = set()  # those of `names` that are saved dense
        if base.packed and not base.contents.published:
            self.settings = _saved_settings(base)
        elif self.trained_on:
            self.settings = _settings(self.kind, self.double, self.dtype)
            choose = _chosen_by_stock if self.stock else _chosen
            self.chosen = choose(base, self.settings, training.skip)
            self.names = base.packed | self.chosen
        elif base.packed:  # for a result that no longer fits the published layout
            self.settings = _settings("nf4", True, self.dtype)

    def apply(self, matrices: Any, shape: Sequence[int]) -> QuantizedWeight:
        """`matrices` are [outputs, inputs], or a stack's as they are stored."""
        quantize = quantize_nearest if self.stock else quantize_dense
        return quantize(matrices, shape, self.kind, self.double, self.dtype)

    def describe(self) -> str:
        """What was done to a dense base."""
        loader = "from_pretrained" if self.stock else "safeq.load"
        return (
            f"loaded in {str(self.dtype).removeprefix('torch.')} as by {loader}, after quantizing "
            f"{len(self.names & self.chosen)} of its weights to {self.trained_on}"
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
    settings.llm_int8_skip_modules = [entry for entry in skip if entry]
    if settings.load_in_8bit:  # experts have no int8 format, so they were dense in training
        experts = [name for name, m in model.named_modules() if interface.is_supported(m)]
        settings.llm_int8_skip_modules += [rf"{re.escape(name)}(?=\.|$)" for name in experts]
    kept = {name.rpartition(".")[0] for name in base.packed}
    settings.llm_int8_skip_modules += [rf"{re.escape(name)}(?=\.|$)" for name in sorted(kept)]
    with refusing():
        arguments = prepare_arguments(files.folder, type(model), settings, {"config": model.config})
        cls = Int8Quantizer if settings.load_in_8bit else Quantizer
        chooser = cls(arguments["quantization_config"], pre_quantized=False)
        chooser.preprocess_model(model, checkpoint_files=list(map(str, files.shards)))
    return {*chooser.stacks, *(f"{name}.weight" for name in chooser.layers)} & base.sources.keys()


def _chosen_by_stock(base: Base, settings: BitsAndBytesConfig, skip: Sequence[str]) -> set[str]:
    """The parameters that transformers would quantize. Any skip list replaces its usual one."""
    model, settings = copy.deepcopy(base.model), copy.copy(settings)
    settings.llm_int8_skip_modules = [entry for entry in skip if entry] if skip else None
    with refusing(), torch.device("meta"):
        chooser = AutoHfQuantizer.from_config(settings, pre_quantized=False)
        chooser.preprocess_model(model, device_map=None)
    # A head that is tied to an embedding gets its floats, whatever the list says.
    tables = [f"{name}.weight" for name, m in model.named_modules() if isinstance(m, nn.Embedding)]
    tied = {base.sources.get(name) for name in tables}
    names = {f"{name}.weight" for name, _ in quantized_layers(model)}
    return {name for name in names & base.sources.keys() if base.sources[name] not in tied}


class TrainingConfig:
    """`architecture` is the base's, with the `changed` settings from the adapter's `folder`."""

    def __init__(self, base: Any, folder: Path) -> None:
        self.architecture, self.path = base, folder / "config.json"
        self.changed: list[str] = []
        self._pad: int | None = None
        self._dtype: Any = None
        self._skip: Any = None
        saved = read_config(folder) or {}
        if "model_type" not in saved:
            return
        try:
            trained, settings = dry_run.read_architecture(saved, folder), _as_dict(base)
            self._overlay(*self._counterparts(base, settings, trained), "")
            self._dtype = getattr(trained, "dtype", None)
            self._skip = saved_quantization(saved).get("llm_int8_skip_modules")
            if self.changed:
                self.architecture = dry_run.read_architecture(settings, folder)
                for cls in dry_run.model_classes(base, list(base.architectures or ()))[:1]:
                    dry_run.load(cls, self.architecture, {})  # or the adapter would get the blame
        except LoadFailure as failure:
            raise self._refusal(
                f"transformers cannot build a model from it. {failure}"
            ) from failure

    def complete(self, training: Training) -> Training:
        """With the dtype and the skip list that the config records, unless options give them."""
        dtype = training.dtype or (self._dtype if self._dtype in FLOATS else None)
        return replace(training, dtype=dtype, skip=training.skip or self._skip or ())

    def finish(self, config: Any) -> None:
        """A new padding token can be named only once the embedding has grown to hold it."""
        text = config.get_text_config()
        if self._pad is not None and self._pad < getattr(text, "vocab_size", 0):
            text.pad_token_id = self._pad

    def _counterparts(self, base: Any, settings: Any, trained: Any) -> tuple[Any, Any]:
        """The settings of the same model on both sides. One may be the other's language model."""
        if trained is not None and trained.model_type == base.model_type:
            return settings, _as_dict(trained)
        if trained is None or type(trained.get_text_config()) is not type(base.get_text_config()):
            raise self._refusal(f"It describes another model than BASE, a {base.model_type}.")
        return settings.get("text_config", settings), _as_dict(trained.get_text_config())

    def _overlay(self, settings: dict[str, Any], trained: dict[str, Any], place: str) -> None:
        for name, value in trained.items():
            old = settings.get(name)
            if name in _NOT_TAKEN or name.startswith("_") or value == old:
                continue
            if isinstance(old, dict) and "model_type" in old and isinstance(value, dict):
                self._overlay(old, value, name)
                continue
            if '{"__float__": "NaN"}' in json.dumps(value):  # as transformers writes it
                raise self._refusal(f"Its {name} holds NaN.")
            self.changed.append(f"{place}.{name}" if place else name)
            size = settings.get("vocab_size") or math.inf
            if name == "pad_token_id" and isinstance(value, int) and value >= size:
                self._pad = value
            else:
                settings[name] = value

    def _refusal(self, problem: str) -> Exception:
        fix = "Name the model that was trained as BASE, or delete that file."
        return refusal(f"with {self.path}", problem, fix, "config-mismatch")


def _as_dict(config: Any) -> dict[str, Any]:
    """With transformers' defaults and present names, whichever release saved the file."""
    return json.loads(config.to_json_string(use_diff=False))
