"""Finding a checkpoint's files, here or on the Hugging Face Hub, and reading their tensors."""

import json
import os
import pickle
import re
import threading
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from safeq.errors import CheckpointError, let_interrupts_through

# In the order in which transformers and peft prefer them.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_DIFFUSERS_FILES = tuple(
    f"diffusion_pytorch_model.{form}{index}"
    for form in ("safetensors", "bin")
    for index in ("", ".index.json")
)
# Patterns, in which * also matches "/". Publishers add the same weights for other programs.
OTHER_FORMATS = (
    *(f"{folder}/*" for folder in ("original", "metal", "onnx", "openvino", "coreml")),
    *(f"*.{suffix}" for suffix in ("gguf", "llamafile", "onnx", "onnx_data", "onnx.data")),
    *(f"*.{suffix}" for suffix in ("h5", "keras", "msgpack", "nemo", "ot", "tflite")),
    "*.mlpackage/*",
    "*.ckpt*",
    "consolidated*",
    "openvino_model*",
    "tf_model*",
    "flax_model*",
)
TRAINING_RUN = ("checkpoint-*/*", "last-checkpoint/*", "global_step*/*", "optimizer.*")
_LARGEST_JSON = 100 << 20
# Pages of a mapped file stay resident until it is closed, and opening it parses its header.
_BYTES_PER_OPENING = 16 << 20


@dataclass(frozen=True)
class Files:
    """One set of weights: a file, or an index and its shards."""

    entry: Path
    shards: list[Path]
    index: dict[str, Path] = field(default_factory=dict)  # where each key is promised to be

    @classmethod
    def at(cls, entry: Path) -> "Files":
        if not is_index(entry):
            return cls(entry, [entry])
        index = _read_index(entry)
        return cls(entry, sorted(set(index.values())), index)

    @property
    def folder(self) -> Path:
        return self.entry.parent


def locate(name: str | os.PathLike[str], whole: bool = False, also: Sequence[str] = ()) -> Path:
    """The local folder or file.

    Of a Hub repository it fetches one copy of the weights and `also` those patterns, or else the
    `whole`.
    """
    path = Path(name).expanduser()
    if not os.path.exists(path):
        path = _download(os.fspath(name), None) if whole else _download_one_copy(name, also)
    return path.parent if is_index(path) and path in _entry_points(path.parent) else path


def fetch_config(name: str) -> Path:
    """The folder with a model's config.json, which is all that is fetched of a Hub repository."""
    path = Path(name).expanduser()
    folder = path if os.path.exists(path) else _download(name, ["config.json"])
    read_json(folder / "config.json")
    return folder


def loaded_sets(source: Path) -> list[Files]:
    """The weights that `from_pretrained` reads: a model's, an adapter's, a pipeline's parts'."""
    if not source.is_dir():
        return [Files.at(source)]
    folders = [source]
    if (source / "model_index.json").exists():
        folders = [source / name for name in read_json(source / "model_index.json")]
    entries = [entry for folder in folders if folder.is_dir() for entry in _entry_points(folder)]
    if not entries:
        raise CheckpointError(
            f"{source} has no model.safetensors, pytorch_model.bin or index of shards. "
            "Name the folder that save_pretrained wrote, or one file."
        )
    return [Files.at(entry) for entry in entries]


def is_loaded(files: Files) -> bool:
    """Whether these are the weights that their folder's config describes."""
    return files.entry in _entry_points(files.folder)


def is_index(path: Path) -> bool:
    return bool(re.search(r"\.index(\.\w+)?\.json$", path.name))  # \w+ is a variant, such as fp16


def _entry_points(folder: Path) -> Iterator[Path]:
    model = _first(folder, (*_named_in_config(folder), *MODEL_FILES, *_DIFFUSERS_FILES))
    adapter = _first(folder, ADAPTER_FILES)
    yield from filter(None, (model, adapter))
    if not (model or adapter):
        others = list(filter(is_index, folder.glob("*.json"))) or list(folder.glob("*.safetensors"))
        if len(others) == 1:
            yield others[0]


def _first(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if os.path.lexists(folder / name)), None)


def _named_in_config(folder: Path) -> list[str]:
    name = (read_config(folder) or {}).get("transformers_weights")
    return [name] if isinstance(name, str) and name == Path(name).name else []


def _download_one_copy(name: str | os.PathLike[str], also: Sequence[str]) -> Path:
    """safetensors if the repository has them, or else pickles, or else whatever is left."""
    usual, copies = ["*.safetensors", "*.json", *also], [*OTHER_FORMATS, *TRAINING_RUN]
    for wanted, unwanted in (
        (usual, [*copies, "pytorch_model*"]),
        (["*model*.bin", "*.json"], copies),
        (["*.safetensors", "*.json"], ["*/*"]),
    ):
        folder = _download(os.fspath(name), wanted, unwanted)
        with suppress(CheckpointError):
            if all(shard.exists() for files in loaded_sets(folder) for shard in files.shards):
                break
    return folder


def _download(name: str, wanted: list[str] | None, unwanted: list[str] | None = None) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name.endswith((".safetensors", ".bin")):
        raise CheckpointError(f"{name} does not exist.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:  # the client's errors share no base class with its transport's
        let_interrupts_through(error)
        raise CheckpointError(f"{name} is no local path, and the Hub says: {error}") from error


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any] | None:
    return read_json(folder / name) if os.path.lexists(folder / name) else None


def read_json(path: Path) -> dict[str, Any]:
    """In any Unicode encoding, of which stock reads only plain UTF-8."""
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
    names = read_json(path).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise CheckpointError(f"{path} has no weight_map from keys to shards.")
    for name in names.values():
        # Only names are judged: the Hub's cache consists of links that lead out of the folder.
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{path} names a shard outside its folder: {name!r}.")
    return {key: path.parent / name for key, name in names.items()}


class Tensors(Mapping[str, Any]):
    """A checkpoint's tensors as one mapping, read from disk on demand."""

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
                return opened[key]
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
    """The file is mapped, unless it is from before torch 1.6, which loads whole."""
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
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
