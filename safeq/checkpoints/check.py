"""Everything that would keep stock transformers or peft from loading and running a checkpoint."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from safeq.checkpoints import adapter_fit, adapters, architecture
from safeq.checkpoints.adapter_config import CONFIG
from safeq.checkpoints.architecture import RESTORE, not_compared
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.files import (
    ADAPTER_FILES,
    MODEL_FILES,
    Files,
    fetch_config,
    is_loaded,
    loaded_sets,
    locate,
    read_json,
)
from safeq.configs import is_bitsandbytes
from safeq.report import Finding, Report
from safeq.weights.format import PUBLISHED

CONVERT = "Run `safeq convert SRC DST`, and load DST."
# What `from_pretrained` parses, of a model, its tokenizer or its processor.
_SETTINGS = r"(\w+_)?config|tokenizer|special_tokens_map|added_tokens|vocab|model_index"


def check_checkpoint(path: str | os.PathLike[str], base: str | None = None) -> Report:
    """Report what stock transformers or peft would get wrong with a folder, a file or a Hub name.

    `base` replaces the base model that an adapter names. Needs no GPU, and runs no code from the
    checkpoint. Raises `CheckpointError` if the checkpoint cannot be read.
    """
    source, report = locate(path), Report()
    base = base and str(fetch_config(base))
    is_dense = True
    for files in loaded_sets(source):
        contents = Contents(files)
        quantized = contents.formats or contents.scaled or contents.damage or contents.unsupported
        is_dense &= not (quantized or adapters.is_adapter(contents))
        for key in sorted(contents.scaled):
            report.add_route("FP8, which safeq.load quantizes again", key.removesuffix(".weight"))
        for prefix, format in contents.formats.items():
            report.add_route(format.describe(), prefix.removesuffix("."))
        findings = [*map(Finding.from_error, contents.damage), *contents.findings]
        findings += repair_findings(contents, CONVERT)
        findings += whole_findings(contents, base)
        if source.is_dir():
            findings += missing_files(files, contents.config)
            findings += (Finding("bad-json", at.name, why, CONVERT) for at, why in bad_json(files))
        report.findings += located(findings, files, source)
    if is_dense:
        message = "The checkpoint holds no weights in a format that safeq reads."
        fix = "Name the checkpoint of the quantized base model."
        report.findings.append(Finding("not-quantized", str(source), message, fix, "warning"))
    return report


def repair_findings(contents: Contents, fix: str) -> Iterator[Finding]:
    for prefix, repairs in contents.repairs.items():
        yield from (Finding(code, prefix.removesuffix("."), text, fix) for text, code in repairs)


def whole_findings(
    contents: Contents, base: str | None = None, by_stock: bool = True
) -> list[Finding]:
    """What is wrong between the tensors and their config, once every layer is repaired.

    Unless it is loaded `by_stock`, the tensors say which layers are quantized, as in `safeq.load`.
    """
    files, findings = contents.files, list(adapters.factor_findings(contents))
    if contents.stacks:
        findings.append(architecture.needs_safeq_load("as bitsandbytes' fused stacks"))
    elif not contents.published and any(f.kind in PUBLISHED for f in contents.formats.values()):
        findings.append(architecture.needs_safeq_load("as bitsandbytes would", "int4 layers"))
    if contents.damage or not is_loaded(files):
        return findings
    is_adapter = files.entry.name in ADAPTER_FILES
    config = CONFIG if is_adapter else "config.json"
    if not (files.folder / config).exists():
        return findings
    if is_adapter:
        malformed = any(finding.code != "untrained-adapter" for finding in findings)
        return findings if malformed else findings + adapter_fit.compare(contents, base)
    if mismatches := list(_settings_findings(contents)):
        return findings + mismatches
    if contents.unsupported:
        return [*findings, not_compared("safeq cannot read it", contents.unsupported)]
    if contents.settings and not (is_bitsandbytes(contents.settings) or contents.encoding):
        return [*findings, not_compared("it is quantized by another method")]
    return findings + architecture.compare(contents, by_stock)


def missing_files(files: Files, config: dict[str, object] | None) -> Iterator[Finding]:
    """Whether `from_pretrained` would find its way in the folder."""
    name = files.entry.name
    if files.entry.stem == "pytorch_lora_weights":
        return  # diffusers' adapters come without a config
    needed = CONFIG if name in ADAPTER_FILES else "config.json"
    present = {path.name for path in files.folder.glob("adapter_*")}
    if name in MODEL_FILES and CONFIG in present and present.isdisjoint(ADAPTER_FILES):
        message = f"transformers finds {CONFIG}, and then fails for lack of its weights."
        fix = f"Delete {CONFIG} if the adapter is merged. Otherwise restore its weights."
        yield Finding("missing-file", ADAPTER_FILES[0], message, fix)
    if not (files.folder / needed).exists():
        fix = (
            "Copy it from where the weights were saved. To check the tensors alone, name the file."
        )
        yield Finding("missing-file", needed, "The folder cannot be loaded without it.", fix)
    elif config and "model_type" in config:
        known = *MODEL_FILES, *ADAPTER_FILES, config.get("transformers_weights")
        plain = re.sub(r"\.\w+(\.safetensors)$|(?<=\.index)\.\w+(\.json)$", r"\1\2", name)
        if name not in known and plain not in known:  # a variant such as fp16 is found on request
            message = f"transformers does not look for weights in {name}."
            fix = "Rename it. If it is one of several shards, download the others and their index."
            yield Finding("missing-file", "model.safetensors", message, fix)


def bad_json(files: Files) -> Iterator[tuple[Path, str]]:
    """The JSON files that safeq can read and stock cannot, with the reason."""
    for path in sorted(files.folder.glob("*.json")):
        if path == files.entry or re.fullmatch(_SETTINGS, path.stem):
            content = read_json(path)
            if (encoding := json.detect_encoding(path.read_bytes())) != "utf-8":
                yield path, f"It is encoded as {encoding}, and stock reads only plain UTF-8."
            elif path == files.entry and not isinstance(content.get("metadata"), dict):
                yield path, 'The index has no "metadata", which transformers requires.'


def located(findings: list[Finding], files: Files, source: Path) -> list[Finding]:
    """With the subfolder in front of each place, for a pipeline's parts."""
    if not source.is_dir() or files.folder == source:
        return findings
    return [replace(f, where=f"{files.folder.relative_to(source)}/{f.where}") for f in findings]


def _settings_findings(contents: Contents) -> Iterator[Finding]:
    # bitsandbytes' `replace_parameter_4bit` packs experts without a quantization_config.
    others = contents.stacks.keys() | contents.published.keys()
    kinds = {form.kind for prefix, form in contents.formats.items() if prefix not in others}
    flags = {"load_in_8bit" if kind == "int8" else "load_in_4bit" for kind in kinds}
    settings = contents.settings
    for flag in sorted(flags):
        if not settings.get(flag):
            message = f"The weights are quantized, but quantization_config does not set {flag}."
            yield Finding("config-mismatch", "config.json", message, RESTORE)
    # transformers loads any dtype here, and fails only in the first forward pass.
    compute = settings.get("bnb_4bit_compute_dtype")
    dtype = getattr(torch, compute, None) if isinstance(compute, str) else None
    if "load_in_4bit" in flags and isinstance(dtype, torch.dtype) and not dtype.is_floating_point:
        message = f"bnb_4bit_compute_dtype is {compute}, which is not a floating-point dtype."
        fix = 'Set it to "bfloat16", "float16" or "float32".'
        yield Finding("config-mismatch", "config.json", message, fix)
    expects_bytes = is_bitsandbytes(settings) and not settings.get("llm_int8_has_fp16_weight")
    if (expects_bytes or contents.encoding) and not (contents.formats or contents.scaled):
        message = "quantization_config is set, but no weight is quantized."
        fix = "Delete quantization_config from config.json. To quantize, pass it when loading."
        yield Finding("config-mismatch", "config.json", message, fix)
