"""The files beside the merged weights: the adapter's tokenizer and settings, or the base's."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig
from transformers.trainer_utils import align_special_tokens
from transformers.utils import GENERATION_CONFIG_NAME

from safeq.checkpoints import copying, dry_run
from safeq.checkpoints.dry_run import LoadFailure
from safeq.checkpoints.files import read_config, read_json
from safeq.checkpoints.merging.carried import CarriedFiles
from safeq.errors import CheckpointError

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
