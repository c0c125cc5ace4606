"""The files on this machine that a model was loaded from. Nothing is downloaded."""

import functools
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

# The files may have been moved or changed since the load.
UNREADABLE = OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError


# Paths, each with its inode, size and time of change: a cache's key that a rewrite changes.
SavedFiles = tuple[tuple[Path, int, int, int], ...]


def weight_files(name: str) -> list[SavedFiles]:
    """Those in the model's folder, or else in each subfolder: a model does not note which."""
    root = Path(name)
    if not root.is_dir():  # without a pattern, every file of the repository must be in the cache
        root = Path(snapshot_download(name, local_files_only=True, allow_patterns="config.json"))
    if files := _within(root):
        return [files]
    return [_within(config.parent) for config in sorted(root.glob("*/config.json"))]


def saved_keys(name: str) -> list[str]:
    """The names of the checkpoint's tensors, or none if it cannot be read."""
    with suppress(*UNREADABLE):
        return [key for files in (weight_files(name) if name else []) for key in _keys(files)]
    return []


def saved_tensors(files: SavedFiles, shapes: frozenset[tuple[int, ...]]) -> list[torch.Tensor]:
    """The tensors that have one of these shapes, mapped and unread."""
    tensors = []
    for path, *_ in files:
        if path.suffix == ".bin":
            tensors += [t for t in _mapped(path).values() if getattr(t, "shape", None) in shapes]
            continue
        with safe_open(path, "pt") as file:
            keys = [k for k in file.offset_keys() if tuple(file.get_slice(k).get_shape()) in shapes]
            tensors += map(file.get_tensor, keys)
    return tensors


def _within(folder: Path) -> SavedFiles:
    paths = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    stats = {path: path.stat() for path in paths}
    return tuple((path, s.st_ino, s.st_size, s.st_ctime_ns) for path, s in stats.items())


@functools.lru_cache(16)
def _keys(files: SavedFiles) -> list[str]:
    keys: list[str] = []
    for path, *_ in files:
        if path.suffix == ".bin":
            keys += _mapped(path)
            continue
        with safe_open(path, "pt") as file:
            keys += file.keys()
    return keys


def _mapped(path: Path) -> dict[str, torch.Tensor]:
    # A `.bin` from before torch 1.6 cannot be mapped, and is older than 4-bit LoRA.
    return torch.load(path, "cpu", weights_only=True, mmap=True) if zipfile.is_zipfile(path) else {}
