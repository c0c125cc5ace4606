"""A checkpoint's tensors as one mapping, read from disk on demand."""

import os
import pickle
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from safeq.checkpoints.files import Files
from safeq.errors import CheckpointError, let_interrupts_through
from safeq.private.torch import file_offset, leaving_data_on_disk

# Pages of a mapped file stay resident until it is closed, and opening it parses its header.
_BYTES_PER_OPENING = 16 << 20


class Tensors(Mapping[str, Any]):
    def __init__(self, files: Files) -> None:
        self.shard_of: dict[str, Path] = {}
        self._path: Path | None = None
        self._opened: Any = None
        self._bytes_read = 0
        self._lock = threading.Lock()
        for path in files.shards:
            for key in self._open(path).keys():  # noqa: SIM118 (safe_open is not iterable)
                if self.shard_of.setdefault(key, path) != path:
                    raise CheckpointError(f"{key} is in both {self.shard_of[key]} and {path}.")
        for key, path in files.index.items():
            if key not in self.shard_of:
                raise CheckpointError(f"The index lists {key}, but {path} does not hold it.")

    def __getitem__(self, key: str) -> Any:
        path = self.shard_of[key]
        with self._lock:
            opened = self._open(path)
        with _reading(path):
            if isinstance(opened, dict):
                value = opened[key]
                start = file_offset(value) if isinstance(value, torch.Tensor) else None
                return value if start is None else _map(path, value, start)
            tensor = opened.get_tensor(key)
        self._bytes_read += tensor.nbytes
        return tensor

    def __contains__(self, key: object) -> bool:
        return key in self.shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self.shard_of)

    def __len__(self) -> int:
        return len(self.shard_of)

    def _open(self, path: Path) -> Any:
        if path != self._path or self._bytes_read > _BYTES_PER_OPENING:
            self._opened = None
            if not os.path.isfile(path):
                raise CheckpointError(f"{path} is missing, or is not a regular file.")
            with _reading(path):
                self._opened = _load_pickled(path) if is_pickled(path) else safe_open(path, "pt")
            self._path, self._bytes_read = path, 0
        return self._opened


def is_pickled(path: Path) -> bool:
    return path.suffix in (".bin", ".pt", ".pth")


def _load_pickled(path: Path) -> dict[str, Any]:
    """Tensors without their data, but with its place. Files from before torch 1.6 load whole."""
    try:
        with leaving_data_on_disk() if zipfile.is_zipfile(path) else nullcontext():
            content = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds more than tensors, and is not safe to unpickle") from None
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise ValueError("it is not a state dict")
    for key, value in content.items():
        if isinstance(value, torch.Tensor) and (
            value.layout != torch.strided or value.nbytes > value.untyped_storage().nbytes() + 2**20
        ):
            raise ValueError(f"{key} claims the shape {list(value.shape)} without the data for it")
    return content


def _map(path: Path, outline: torch.Tensor, start: int) -> torch.Tensor:
    """One tensor on a mapping of its own, so that its pages are released with it."""
    whole = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    values = whole[start : start + outline.untyped_storage().nbytes()].view(outline.dtype)
    offset = values.storage_offset() + outline.storage_offset()
    return values.as_strided(outline.shape, outline.stride(), offset)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can make either parser raise almost anything
        let_interrupts_through(error)
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"Cannot read {path}: {reason}. If it is truncated, or is a Git LFS pointer, "
            "download it again."
        ) from error
