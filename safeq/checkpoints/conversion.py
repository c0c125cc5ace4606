"""Writing a copy of a checkpoint that stock transformers loads, and changing nothing else."""

import json
import os
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tqdm.auto import tqdm

from safeq.checkpoints import check, copying
from safeq.checkpoints.adapter_fit import OLD_LAYOUT
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.files import (
    Files,
    Tensors,
    is_index,
    is_pickled,
    loaded_sets,
    locate,
    read_json,
)
from safeq.errors import CheckpointError, QuantStateError
from safeq.report import Finding, Report
from safeq.weights.bnb.state_dict import has_state
from safeq.weights.schemes import LAYOUTS

# The errors that leave a copy worth having.
_LOADABLE = ("untrained-adapter", "weight-read", "unknown-option", OLD_LAYOUT, "random-layer")
_REPAIRED = "safeq convert repaired it."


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
    copying.refuse_existing(target)
    source, report = locate(src, whole=True), Report()
    source = source.parent if is_index(source) else source
    copying.refuse_inside(target, source)
    sets = [_validated(files, source, layout, report) for files in loaded_sets(source)]

    report.findings += copying.clear_leftovers(target)
    with copying.staging(target) as staged:
        if source.is_dir():
            _write_folder(sets, source, staged, target, layout, report)
        elif target.suffix in (".safetensors", ".bin"):
            _write_shard(sets[0], source, staged)
        else:
            staged.mkdir()
            _write_shard(sets[0], source, staged / source.name)
    return report


def require_loadable(contents: Contents, source: Path, by_stock: bool = True) -> list[Finding]:
    """Raises for what no copy can mend, before anything is written. Returns the lesser faults."""
    if contents.damage:
        raise contents.damage[0]
    findings = contents.findings + check.whole_findings(contents, by_stock=by_stock)
    for f in check.located(findings, contents.files, source):
        if f.severity == "error" and f.code not in _LOADABLE:
            expected, found = "one that stock loads", f"this: {f.message.removesuffix('.')}"
            raise QuantStateError(f.where, "checkpoint", expected, found, f.fix, f.code)
    return findings


def _validated(files: Files, source: Path, layout: str | None, report: Report) -> Contents:
    contents = Contents(files, layout)
    findings = require_loadable(contents, source)
    if source.is_dir():
        findings += check.missing_files(files, contents.config)
    findings = [replace(finding, severity="warning") for finding in findings]
    report.findings += check.located(findings + _repairs(contents), files, source)
    for prefix, format in contents.formats.items():
        report.add_route(format._replace(layout="row").describe(), prefix.removesuffix("."))
    return contents


def _repairs(contents: Contents) -> list[Finding]:
    findings = check.repair_findings(contents, _REPAIRED)
    return [replace(finding, severity="repaired") for finding in findings]


def _write_folder(
    sets: list[Contents],
    source: Path,
    staged: Path,
    target: Path,
    layout: str | None,
    report: Report,
) -> None:
    paths = list(copying.walk(source, target))
    others = list(_other_sets(paths, sets, source, layout, report))
    repaired = [contents for contents in sets + others if contents.repairs]
    shards = {shard: contents for contents in repaired for shard in contents.files.shards}
    staged.mkdir()
    copying.copy_entries([path for path in paths if path not in shards], source, staged, target)
    for shard, contents in tqdm(shards.items(), "Converting", unit="file", disable=None):
        _write_shard(contents, shard, staged / shard.relative_to(source))

    for contents in sets:
        for path, why in check.bad_json(contents.files):
            name = path.relative_to(source)
            copying.copy_as_utf8(path, staged / name)
            report.findings.append(Finding("bad-json", str(name), why, _REPAIRED, "repaired"))
    for contents in sets + others:
        if contents.files.index:
            _update_index(staged / contents.files.entry.relative_to(source), bool(contents.repairs))


def _other_sets(
    paths: list[Path], sets: list[Contents], source: Path, layout: str | None, report: Report
) -> Iterator[Contents]:
    """Further quantized weights in the folder, such as a second format or an earlier step."""
    seen = {path for contents in sets for path in (contents.files.entry, *contents.files.shards)}
    for path in [*filter(is_index, paths), *paths]:
        if path in seen or not (is_index(path) or path.suffix in (".safetensors", ".bin")):
            continue
        seen.add(path)
        try:
            files = Files.at(path)
            if seen.intersection(files.index.values()) or not has_state(Tensors(files)):
                continue
            seen.update(files.shards)
            contents = Contents(files, layout)
        except CheckpointError:  # no weights at all, as in training_args.bin
            continue
        name = str(path.relative_to(source))
        for error in contents.damage[:1]:
            message = f"It was copied as it is. {error.layer}: {error.problem}"
            report.findings.append(Finding(error.code, name, message, error.remedy, "warning"))
        if contents.repairs and not contents.damage:
            report.findings += [replace(f, where=f"{name}: {f.where}") for f in _repairs(contents)]
            yield contents


def _write_shard(contents: Contents, shard: Path, copy: Path) -> None:
    """A key stays in its shard, and a new one joins its layer's weight."""
    shard_of = contents.tensors.shard_of
    prefixes = [
        prefix
        for prefix in contents.repairs
        if any(shard_of.get(key) == shard for key in contents.keys_of(prefix))
    ]
    if not prefixes and is_pickled(shard) == is_pickled(copy):
        shutil.copyfile(shard, copy)
    else:
        tensors, metadata = _read_whole(shard)
        for prefix in prefixes:
            repaired, keys = contents.repaired(prefix), contents.keys_of(prefix)
            for key in keys:
                if key not in repaired:
                    tensors.pop(key, None)
                elif shard_of.get(key, shard_of[keys[0]]) == shard:
                    tensors[key] = _own(repaired[key])
        if is_pickled(shard) and not is_pickled(copy):
            for key, value in tensors.items():
                if not isinstance(value, torch.Tensor):
                    raise CheckpointError(f"{key} in {shard} is not a tensor. Convert to a .bin.")
                tensors[key] = _own(value)
        _save(tensors, metadata, copy)
    copying.copy_mode(shard, copy)


def _read_whole(shard: Path) -> tuple[dict[str, Any], dict[str, str] | None]:
    if is_pickled(shard):
        mapped = zipfile.is_zipfile(shard)
        return torch.load(shard, "cpu", weights_only=True, mmap=mapped), {"format": "pt"}
    with safe_open(shard, "pt") as opened:
        return load_file(shard), opened.metadata()


def _own(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors refuses shared memory, and torch would save all the memory behind a view."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _save(tensors: dict[str, Any], metadata: dict[str, str] | None, path: Path) -> None:
    if not is_pickled(path):
        save_file(tensors, path, metadata)
        return
    try:
        with path.open("wb") as file:
            torch.save(tensors, file)
    except RuntimeError as error:  # torch's writer raises it over the disk's own error
        raise OSError(str(error.__context__ or error)) from error


def _update_index(path: Path, shards_changed: bool) -> None:
    index = read_json(path)
    updated = index | {"metadata": index.get("metadata") or {}}
    if shards_changed:
        tensors = Tensors(replace(Files.at(path), index={}))
        places = {
            key: at.relative_to(path.parent).as_posix() for key, at in tensors.shard_of.items()
        }
        updated["weight_map"] = places
        if "total_size" in updated["metadata"]:
            size = sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values())
            updated["metadata"] = updated["metadata"] | {"total_size": size}
    if updated != index:
        path.write_text(json.dumps(updated, indent=2) + "\n")
