"""The files on this machine that a model was loaded from. Nothing is downloaded."""

import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

# The files may have been moved or changed since the load.
UNREADABLE = OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError


def weight_files(name: str) -> list[list[Path]]:
    """Those in the model's folder, or else in each subfolder: a model does not note which."""
    root = Path(name)
    if not root.is_dir():  # without a pattern, every file of the repository must be in the cache
        root = Path(snapshot_download(name, local_files_only=True, allow_patterns="config.json"))

    def within(folder: Path) -> list[Path]:
        # A `.bin` from before torch 1.6 cannot be mapped, and is older than 4-bit LoRA.
        pickled = filter(zipfile.is_zipfile, folder.glob("pytorch_model*.bin"))
        return sorted(folder.glob("*.safetensors")) or sorted(pickled)

    if paths := within(root):
        return [paths]
    return [within(config.parent) for config in sorted(root.glob("*/config.json"))]


def saved_keys(name: str) -> list[str]:
    """The names of the checkpoint's tensors, or none if it cannot be read."""
    with suppress(*UNREADABLE):
        groups = weight_files(name) if name else []
        return [key for paths in groups for path in paths for key in _keys(path)]
    return []


def _keys(path: Path) -> list[str]:
    if path.suffix == ".bin":
        return list(torch.load(path, "cpu", weights_only=True, mmap=True))
    with safe_open(path, "pt") as file:
        return file.keys()
