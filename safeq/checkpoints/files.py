"""Finding a checkpoint's files: a folder, one file, or a name on the Hugging Face Hub."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safeq.errors import CheckpointError

# In the order in which transformers prefers them.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_LARGEST_JSON = 100 << 20


@dataclass(frozen=True)
class Files:
    source: Path  # the folder, or the one file that was asked for
    shards: list[Path]
    config: dict[str, Any] | None = None
    index: dict[str, Path] = field(default_factory=dict)  # where each key is promised to be


def locate(name: str | os.PathLike[str]) -> Files:
    path = Path(name).expanduser()
    if not os.path.exists(path):
        path = _download(os.fspath(name))
    if path.is_dir():
        folder, entry = path, _entry_point(path)
    elif path.name.endswith(".index.json"):
        folder, entry = path.parent, path
    else:
        return Files(path, [path])
    config = _read_json(folder / "config.json") if (folder / "config.json").exists() else None
    if entry.suffix != ".json":
        return Files(folder, [entry], config)
    index = _read_index(entry)
    return Files(folder, sorted(set(index.values())), config, index)


def _entry_point(folder: Path) -> Path:
    for name in _ENTRY_POINTS:
        if os.path.lexists(folder / name):
            return folder / name
    others = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if len(others) != 1:
        raise CheckpointError(
            f"{folder} has no model.safetensors, pytorch_model.bin or index of shards. "
            "Name the folder that save_pretrained wrote, or one file."
        )
    return others[0]


def _download(name: str) -> Path:
    hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    if not hub_name or name.endswith((".safetensors", ".bin")) or Path(name).parent.is_dir():
        raise CheckpointError(f"{name} does not exist.")
    from huggingface_hub import snapshot_download

    try:
        side_files = ["*.json", "*.model", "*.txt", "*.jinja", "*.py", "*.md"]
        folder = Path(snapshot_download(name, allow_patterns=["*.safetensors", *side_files]))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # the client's errors share no base class with its transport's
        raise CheckpointError(f"{name} is no local path, and the Hub says: {error}") from error
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_JSON:
            raise ValueError("it is not a regular file of at most 100 MiB")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object.")
    return content


def _read_index(path: Path) -> dict[str, Path]:
    names = _read_json(path).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise CheckpointError(f"{path} has no weight_map from keys to shards.")
    for name in names.values():
        # Only names are judged: the Hub's cache consists of links that lead out of the folder.
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{path} names a shard outside its folder: {name!r}.")
    return {key: path.parent / name for key, name in names.items()}
