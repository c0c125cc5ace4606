"""Writing a copy of a checkpoint that today's stock transformers loads correctly."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm.auto import tqdm

from safeq.checkpoints.inspection import Checkpoint
from safeq.errors import CheckpointError, QuantStateError
from safeq.report import Finding, Report
from safeq.weights.int8 import LAYOUTS
from safeq.weights.serialized import STATE_KEYS, stock_tensors

_WEIGHT_FILES = shutil.ignore_patterns(
    "model*.safetensors", "pytorch_model*.bin", "*.safetensors.index.json", "*.bin.index.json"
)


def convert(
    src: str | os.PathLike[str], dst: str | os.PathLike[str], layout: str | None = None
) -> Report:
    """Copy `src` to the new path `dst`, with every repairable layer repaired.

    `dst` is a folder, unless `src` is one file and `dst` ends in .safetensors or .bin. `layout`
    names the layout of tiled weights that have lost their label, where the data cannot tell.
    Raises `QuantStateError` for damage beyond repair and `CheckpointError` for trouble with files;
    `dst` then does not exist.
    """
    if layout not in (None, *LAYOUTS[1:]):
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS[1:])}, not {layout!r}")
    target = Path(dst).expanduser()
    _refuse_existing(target)
    checkpoint, report = Checkpoint(src), Report()
    source = checkpoint.files.source
    if target.resolve().is_relative_to(source.resolve()):
        raise CheckpointError(f"{target} is inside {source}, which is never changed.")

    with _staging(target) as folder:
        _write_weights(checkpoint, folder, layout, report)
        result = folder
        if source.is_dir():
            _copy_side_files(checkpoint, folder)
        elif target.suffix in (".safetensors", ".bin"):
            result = folder / "model.safetensors"
            if target.suffix == ".bin":
                tensors = dict(Checkpoint(result).tensors)
                result = folder / "pytorch_model.bin"
                torch.save(tensors, result)
        _refuse_existing(target)
        result.rename(target)
    return report


def _write_weights(
    checkpoint: Checkpoint, folder: Path, layout: str | None, report: Report
) -> None:
    """Write one safetensors shard for each of the source's. A layer's state joins its weight."""
    tensors, shards = checkpoint.tensors, checkpoint.files.shards
    owner = {p + key: p for p in checkpoint.prefixes for key in ("weight", *STATE_KEYS)}
    keys: dict[Path, list[str]] = {shard: [] for shard in shards}
    for key, shard in tensors.shard_of.items():
        if key not in owner or key == owner[key] + "weight":
            keys[shard].append(key)
        elif owner[key] + "weight" not in tensors:
            checkpoint.read(owner[key])  # raises: scales without their weight

    weight_map: dict[str, str] = {}
    size, kinds = 0, set[str]()
    with tqdm(total=sum(map(len, keys.values())), desc="Converting", unit="tensor") as progress:
        for number, shard in enumerate(shards, 1):
            content: dict[str, torch.Tensor] = {}
            for key in keys[shard]:
                entries = {key: tensors[key]}
                if key in owner:
                    entries = _repaired(checkpoint, owner[key], layout, report, kinds)
                for name, value in entries.items():
                    if not isinstance(value, torch.Tensor):
                        raise CheckpointError(f"{name} in {shard} is not a tensor.")
                    # Tied weights share memory, which safetensors refuses.
                    content[name] = value.detach().clone(memory_format=torch.contiguous_format)
                progress.update()
            name = _shard_name(shard, number, len(shards))
            save_file(content, folder / name, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(content, name)
            size += sum(tensor.nbytes for tensor in content.values())

    for finding in checkpoint.config_findings(kinds):
        if finding.severity == "error":
            expected = "settings that match the weights"
            arguments = "quantization_config", expected, "others", finding.fix, finding.code
            raise QuantStateError(finding.where, *arguments)
        report.findings.append(finding)
    if len(shards) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _repaired(
    checkpoint: Checkpoint, prefix: str, layout: str | None, report: Report, kinds: set[str]
) -> dict[str, torch.Tensor]:
    reading, name = checkpoint.read(prefix, layout), prefix.removesuffix(".")
    kinds.add(reading.weight.format.kind)
    report.add_route(reading.weight.format._replace(layout="row").describe(), name)
    fix = "safeq convert repaired it."
    report.findings += [
        Finding(code, name, text, fix, "repaired") for text, code in reading.repairs
    ]
    return {prefix + key: tensor for key, tensor in stock_tensors(reading).items()}


def _shard_name(shard: Path, number: int, count: int) -> str:
    if count > 1:
        return f"model-{number:05d}-of-{count:05d}.safetensors"
    return "adapter_model.safetensors" if shard.stem == "adapter_model" else "model.safetensors"


def _copy_side_files(checkpoint: Checkpoint, folder: Path) -> None:
    """The config, the tokenizer and the like, but no second, unrepaired copy of the weights."""
    source, shards = checkpoint.files.source, set(checkpoint.files.shards)

    def skipped(directory: str, names: list[str]) -> set[str]:
        here = Path(directory)
        weights = _WEIGHT_FILES(directory, names) if here == source else set()
        for name in names:
            path = here / name
            linked_folder = path.is_symlink() and path.is_dir()  # may lead back up, without end
            if path in shards or linked_folder or name in (".git", ".cache"):
                weights.add(name)
        return weights

    mode = folder.stat().st_mode
    shutil.copytree(
        source, folder, ignore=skipped, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    folder.chmod(mode)  # a read-only source must not keep the copy from being moved into place


def _refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise CheckpointError(f"{target} already exists. Choose a new path.")


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """A folder beside `target`, from which one rename publishes the finished result."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".safeq-", dir=target.parent) as scratch:
            folder = Path(scratch, "checkpoint")
            folder.mkdir()
            yield folder
    except CheckpointError:
        raise
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {target}: {error}") from error
