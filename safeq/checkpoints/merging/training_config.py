"""The model's config as training left it, which some trainers save beside the adapter."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from safeq.checkpoints import dry_run
from safeq.checkpoints.contents import quantization_settings
from safeq.checkpoints.dry_run import LoadFailure
from safeq.checkpoints.files import read_config
from safeq.checkpoints.merging.quantization import Training
from safeq.checkpoints.merging.refusal import refusal
from safeq.merging.record import RECORD
from safeq.ops.precision import FLOATS

_NOT_TAKEN = {
    # The merge derives these from the tensors and from its options.
    *("architectures", "dtype", "quantization_config", "tie_word_embeddings", "vocab_size", RECORD),
    # These describe a file.
    *("auto_map", "transformers_version", "transformers_weights"),
    # Training sets these for its own needs, and they would slow or break generation.
    *("gradient_checkpointing", "output_router_logits", "use_cache"),
    *("output_attentions", "output_hidden_states"),
}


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
            trained, settings = dry_run.read_architecture(saved, folder), _settings(base)
            self._overlay(*self._counterparts(base, settings, trained), "")
            self._dtype = getattr(trained, "dtype", None)
            self._skip = quantization_settings(saved).get("llm_int8_skip_modules")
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
            return settings, _settings(trained)
        if trained is None or type(trained.get_text_config()) is not type(base.get_text_config()):
            raise self._refusal(f"It describes another model than BASE, a {base.model_type}.")
        return settings.get("text_config", settings), _settings(trained.get_text_config())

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


def _settings(config: Any) -> dict[str, Any]:
    """With transformers' defaults and present names, whichever release saved the file."""
    return json.loads(config.to_json_string(use_diff=False))
