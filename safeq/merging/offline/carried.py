"""What a merge takes over unchanged: files of the base and of the adapter, and further tensors."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig
from transformers.trainer_utils import align_special_tokens
from transformers.utils import GENERATION_CONFIG_NAME

from safeq import ops
from safeq.checkpoints import copying
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.files import (
    OTHER_FORMATS,
    TRAINING_RUN,
    Files,
    Tensors,
    is_index,
    is_pickled,
    read_config,
    read_json,
)
from safeq.errors import CheckpointError
from safeq.loading import dry_run
from safeq.loading.dry_run import LoadFailure
from safeq.loading.keys import KeyMap
from safeq.merging.offline.base import Base
from safeq.report import Finding
from safeq.weights.format import as_parameter

# The names under which transformers and peft look for weights, with variants, shards and indexes.
_LOADED = re.compile(r"(pytorch_|adapter_)?model([.-].*)?\.(safetensors|bin|index\..*json)")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")

_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY = (
    "tokenizer.*",
    "*vocab*",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "bpe.codes",
    "tekken.json",
)
_TOKENIZER = (
    *_VOCABULARY,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenization_*.py",
)
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")
_SETTINGS = ("*processor_config.json", "normalizer.json", GENERATION_CONFIG_NAME)
# sentence-transformers saves its further modules, which may be trained, in numbered folders.
_MODULES = ("modules.json", "[0-9]_*/*")
_SENTENCES = (*_MODULES, "sentence_*_config.json", "config_sentence_transformers.json")
_PARSED = ("config.json", "tokenizer.json", "tokens_map.json", "tokens.json", "template.json")
OF_ADAPTER = (*_TOKENIZER, *_TEMPLATES, *_SETTINGS, *_SENTENCES)


class CarriedFiles:
    """`paths` are the entries of the base's folder that the result keeps, parents first."""

    def __init__(self, base: Contents, adapter: Path, target: Path) -> None:
        self.base, self.folder = base, base.files.folder
        own = {base.files.entry, *base.files.shards, self.folder / "config.json"}
        paths = [path for path in copying.walk(self.folder, target) if path not in own]
        stale = {path for path in paths if self._is_named_as_stale(path)}
        stale |= {path for path in paths if path.resolve() == adapter.resolve()}
        others = [path for path in paths if stale.isdisjoint((path, *path.parents))]
        for group in _weight_sets(others):
            if self._holds_the_model(group):  # and the folder around a copy is of no use alone
                stale |= {path if path.parent == self.folder else path.parent for path in group}
        self.paths = [path for path in paths if stale.isdisjoint((path, *path.parents))]
        self.left_out = sorted(path for path in stale if stale.isdisjoint(path.parents))

    def findings(self) -> Iterator[Finding]:
        message = "It is left out, since it belongs to the weights as they were before the merge."
        for path in self.left_out:
            name = path.relative_to(self.folder).as_posix()
            yield Finding("left-out", name, message, "Export it again from DST.", "warning")

    def _is_named_as_stale(self, path: Path) -> bool:
        name = path.relative_to(self.folder).as_posix() + "/" * path.is_dir()
        patterns = *OTHER_FORMATS, *TRAINING_RUN, "adapter_config.json"
        return bool(_LOADED.fullmatch(name)) or any(fnmatchcase(name, p) for p in patterns)

    def _holds_the_model(self, group: list[Path]) -> bool:
        """Under the same keys in any format, or under any keys in the same shapes."""
        shards, ours = [path for path in group if not is_index(path)], self.base.dense_outline()
        try:
            tensors = Tensors(Files(shards[0], shards))
            shapes = Counter(value.shape for value in tensors.values())
        except (CheckpointError, AttributeError):  # more than a state dict, so judge by its size
            return 8 * _size(shards) > _size(self.base.files.shards)
        matrices = Counter(tensor.shape for tensor in ours.values() if tensor.dim() > 1)
        same_keys = len(ours.keys() & tensors.keys()) > 0.9 * len(ours)
        return same_keys or 2 * (matrices & shapes).total() > matrices.total()


class CarriedTensors:
    """The saved tensors that transformers never loads, such as a draft head for vLLM.

    Those that the base's own class does load, but the adapter's does not, are `replaced`.
    """

    def __init__(self, base: Base, original: Any) -> None:
        self.base, self.replaced = base, []
        names = list(original.architectures or ()) if base.unused else []
        for cls in dry_run.model_classes(original, names)[:1]:
            routes = KeyMap(dry_run.load(cls, original, {})[0])
            self.replaced = [key for key in base.unused if routes.of(key)]
        self.keys = sorted({*base.unused} - {*self.replaced})

    def read(self, quantized: bool, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
        """Each keeps its bits, except that a dense result has no quantized weight."""
        contents = self.base.contents
        for key in self.keys:
            if (prefix := self.base.prefixes.get(key)) is None:
                yield {key: contents.dense(key, dtype)}
            elif quantized:
                yield contents.repaired(prefix)
            else:
                weight = contents.read(prefix).weight
                values = ops.dequantize(weight, dtype)
                yield {key: as_parameter(values, contents.shape_of(prefix), weight.format.kind)}

    def layers(self, packed: bool) -> list[str]:
        """The names of the quantized or the dense linear layers among them, for the skip list."""
        outline = self.base.contents.dense_outline()
        weights = [key for key in self.keys if key.endswith(".weight") and outline[key].dim() == 2]
        return [k.removesuffix(".weight") for k in weights if (k in self.base.prefixes) == packed]

    def findings(self) -> Iterator[Finding]:
        cls = type(self.base.model).__name__
        message = f"The adapter's model, a {cls}, has no place for it, so it is left out."
        for key in self.replaced:
            yield Finding("unused-tensor", key, message, "None, unless it is needed.", "warning")


def _weight_sets(paths: list[Path]) -> list[list[Path]]:
    """The files that torch may read, with the shards of one model and their index together."""
    sets = defaultdict(list)
    for path in paths:
        if path.is_file() and (is_pickled(path) or path.suffix == ".safetensors"):
            sets[path.with_name(_SHARD_NUMBER.sub("", path.name))].append(path)
    indexes = {name: name.with_name(f"{name.name}.index.json") for name in sets}
    return [shards + [indexes[name]] * indexes[name].exists() for name, shards in sets.items()]


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


class Companions:
    """The adapter's files, which were saved by its training, and for the rest the base's."""

    def __init__(self, carried: CarriedFiles, adapter: Path) -> None:
        base = self.base = carried.folder
        self.adapter, self.newer = adapter, _find(adapter, OF_ADAPTER)
        # Leftovers of the older tokenizer or template would override parts of the newer one.
        self.tokenizer = adapter if _find(adapter, _VOCABULARY) else base
        stale = _find(base, _TOKENIZER) if self.tokenizer == adapter else {}
        settings = read_config(adapter, _TOKENIZER_CONFIG) or {}
        if _find(adapter, _TEMPLATES) or settings.get("chat_template"):
            stale |= _find(base, _TEMPLATES)
        if "modules.json" in self.newer:
            stale |= _find(base, _MODULES)
        replaced = {base / name for name in stale | self.newer}
        self.older = [path for path in carried.paths if path not in replaced]
        older = {name: at for name, at in _find(base, OF_ADAPTER).items() if at in self.older}
        self.parsed = {n: path for n, path in (older | self.newer).items() if n.endswith(_PARSED)}
        for path in self.parsed.values():
            read_json(path)

    def describe(self) -> str:
        found = _find(self.tokenizer, _VOCABULARY)
        return f"from {self.tokenizer}" if found else "none, since neither folder has one"

    def write(self, model: Any, folder: Path, target: Path) -> None:
        """All files but the model's config, which this brings into line with them.

        `folder` will be renamed to `target`.
        """
        copying.copy_entries(self.older, self.base, folder, target)
        for name in self.newer:
            (folder / name).parent.mkdir(exist_ok=True)
        copying.copy_entries(list(self.newer.values()), self.adapter, folder, target)
        for name, path in self.parsed.items():
            copying.copy_as_utf8(path, folder / name)
        try:
            with dry_run.attempt():
                self._settle_generation(model, folder)
        except LoadFailure as failure:
            raise CheckpointError(
                f"Cannot read the tokenizer or generation config in {self.adapter}. {failure}"
            ) from failure

    def _settle_generation(self, model: Any, folder: Path) -> None:
        path, saved = folder / GENERATION_CONFIG_NAME, read_config(folder, GENERATION_CONFIG_NAME)
        if saved is None:  # old configs hold these settings themselves
            settings = GenerationConfig.from_model_config(read_json(self.base / "config.json"))
        else:
            settings = GenerationConfig.from_dict(saved)
        model.generation_config = settings
        if self._align_special_tokens(model, folder) or saved is None:
            settings.to_json_file(path)
        if not model.can_generate():
            path.unlink()

    def _align_special_tokens(self, model: Any, folder: Path) -> bool:
        """As Trainer does, or a model that was taught a new end of turn would never stop."""
        if _special_tokens(folder) == _special_tokens(self.base):
            return False
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=model.config, trust_remote_code=False
        )
        ids = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        size = getattr(model.config.get_text_config(), "vocab_size", 0)
        if any(number is not None and number >= size for number in ids):
            return False  # it has no embedding, and the config would no longer load
        align_special_tokens(model, tokenizer)
        return True


def _find(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def _special_tokens(folder: Path) -> list[Any]:
    settings = read_config(folder, _TOKENIZER_CONFIG) or {}
    tokens = (settings.get(f"{role}_token") for role in ("bos", "eos", "pad"))
    return [token.get("content") if isinstance(token, dict) else token for token in tokens]
