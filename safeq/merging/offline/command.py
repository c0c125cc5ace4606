"""The steps of `safeq merge`: read and refuse, then write."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from safeq.checkpoints import check as inspection
from safeq.checkpoints import copying
from safeq.checkpoints.architecture import needs_safeq_load
from safeq.checkpoints.contents import Contents
from safeq.checkpoints.conversion import require_loadable
from safeq.checkpoints.files import ADAPTER_FILES, loaded_sets, locate, read_json
from safeq.configs import is_bitsandbytes
from safeq.errors import CheckpointError
from safeq.experts.interface import is_supported
from safeq.loading import dry_run
from safeq.loading.published import published_config
from safeq.merging import config
from safeq.merging.math import Tally
from safeq.merging.offline.adapted import fit
from safeq.merging.offline.adapter import SavedAdapter
from safeq.merging.offline.carried import OF_ADAPTER, CarriedFiles, CarriedTensors, Companions
from safeq.merging.offline.refusal import IN_MEMORY, refusal
from safeq.merging.offline.results import Results
from safeq.merging.offline.training import Quantization, Training, TrainingConfig
from safeq.merging.offline.writing import taking_torchs_threads, write_weights
from safeq.repairs.skip_list import skips_for
from safeq.report import Finding, Report
from safeq.weights.format import PUBLISHED


@dataclass
class Outcome:
    base: str  # the weights that the adapter was added to, in words
    result: str
    tokenizer: str
    kept: float | None  # None if the adapter's factors change nothing
    noise: float | None  # that of the rounding, in units of the adapter's size
    findings: list[Finding]
    settings: list[str]  # those that come from the config beside the adapter

    def __str__(self) -> str:
        lines = [str(Report(self.findings))] if self.findings else []
        lines += [f"Base: {self.base}", f"Result: {self.result}", f"Tokenizer: {self.tokenizer}"]
        if self.settings:
            lines.append(f"From the config beside the adapter: {', '.join(self.settings)}")
        if self.kept is not None:
            noise = f"with rounding noise of {self.noise:.2f} times its size"
            lines.append(f"Kept {self.kept:.1%} of the adapter, {noise}")
        return "\n".join(lines)


@torch.no_grad()
def merge_checkpoint(
    base: str | os.PathLike[str],
    adapter: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    *,
    quantized: bool = False,
    dtype: torch.dtype | None = None,
    trained_on: str | None = None,
    skip: Sequence[str] = (),
    trained_in: torch.dtype | None = None,
    stock: bool = False,
    layout: str | None = None,
) -> Outcome:
    """Write to the new folder `dst` what `safeq.merge` and `save_pretrained` would.

    A dense `base` is first quantized as `trained_on` says, such as "nf4-double", but for the
    modules in `skip`: in the dtype `trained_in`, and as `safeq.load` or else `stock` would.
    Raises `QuantStateError` for a damaged base or an adapter that cannot be merged into it, and
    `CheckpointError` for trouble with files; `dst` then does not exist.
    """
    target = Path(dst).expanduser()
    copying.refuse_existing(target)
    with taking_torchs_threads() as workers:
        saved = SavedAdapter.read(locate(adapter, also=OF_ADAPTER))
        copying.refuse_inside(target, saved.folder)
        contents, original = _read_base(locate(base, also=["*"]), target, layout)
        training = Training(trained_on, skip, trained_in, stock)
        training.require_agreement(contents, quantized)
        files = CarriedFiles(contents, saved.folder, target)
        beside = Companions(files, saved.folder)
        trained = TrainingConfig(original, saved.folder)
        if trained_on and (contents.encoding or not contents.formats):
            training = trained.complete(training)
        adapted = fit(contents, saved, training.as_loaded(trained.architecture, contents))
        _refuse_unmatched(skip, adapted.model)
        quantization = Quantization(adapted.base, training)
        # Training cannot have quantized what it did not load.
        quantization.names = adapted.base.packed.union(
            filter(adapted.was_loaded, quantization.names)
        )
        results = Results(adapted, quantization, dtype)
        carried = CarriedTensors(adapted.base, original)

        leftovers = copying.clear_leftovers(target)
        with copying.staging(target) as staged:
            staged.mkdir()
            trained.finish(adapted.model.config)
            beside.write(adapted.model, staged, target)
            tensors = carried.read(quantized, results.precision.dtype)
            tally = write_weights(results, quantized, staged, workers, tensors)
            _write_config(results, carried, quantized, tally, staged)

    findings = [
        *saved.warnings,
        *_notes(results, quantized, beside),
        *results.findings(tally, quantized),
    ]
    findings += [*carried.findings(), *files.findings(), *leftovers]
    form = "quantized as the base is, the rest in" if quantized else "dense, in"
    result = (
        f"{type(adapted.model).__name__}, {form} {str(results.precision.dtype).partition('.')[2]}"
    )
    used = f"{base}, {_describe(contents, results.quantization)}"
    return Outcome(
        used, result, beside.describe(), tally.share, tally.noise, findings, trained.changed
    )


def _read_base(source: Path, target: Path, layout: str | None) -> tuple[Contents, Any]:
    """Its tensors, and its config without the quantization."""
    sets = [files for files in loaded_sets(source) if files.entry.name not in ADAPTER_FILES]
    if not sets:
        raise CheckpointError(f"{source} is an adapter. BASE comes first, and then ADAPTER.")
    if (source / "model_index.json").exists():
        raise refusal(str(source), "safeq merge takes transformers' models, and not a pipeline.")
    folder = sets[0].folder
    copying.refuse_inside(target, folder)
    saved = read_json(folder / "config.json")
    contents = Contents(sets[0], layout, scan=False)
    if contents.config is None:
        raise CheckpointError(f"{source} is not the whole model. Name its folder.")
    if contents.unsupported:
        raise refusal(str(source), contents.unsupported)
    if contents.settings and not (is_bitsandbytes(contents.settings) or contents.encoding):
        method = contents.settings.get("quant_method")
        problem = f"safeq merge does not read the weights of {method}."
        raise refusal(str(source), problem, "Name the model's 16-bit checkpoint.")
    require_loadable(contents, folder, by_stock=False)
    architecture = dry_run.read_architecture(saved, folder, contents.tensors)
    if architecture is None:
        problem = "transformers does not know this model, and safeq runs no code from its folder."
        raise refusal(str(source), problem, IN_MEMORY)
    return contents, dry_run.unquantized(architecture)


def _refuse_unmatched(skip: Sequence[str], model: nn.Module) -> None:
    """A misspelt entry would give another base than the one that was trained on."""
    names = [*dict(model.named_modules()), *model.state_dict()]
    try:
        unmatched = [e for e in skip if e and all(should_convert_module(n, [e]) for n in names)]
    except re.error as error:
        raise CheckpointError(
            f"--skip takes regular expressions, and one is broken: {error}"
        ) from error
    if unmatched:
        layers = [
            name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)
        ]
        raise CheckpointError(
            f"--skip {', '.join(unmatched)} matches no module of {type(model).__name__}, whose "
            f"layers have names such as {(layers or names)[0]}. Correct it, or leave it out."
        )


def _write_config(
    results: Results, carried: CarriedTensors, quantized: bool, tally: Tally, folder: Path
) -> None:
    model = results.adapted.model
    config.forget_quantization_and_adapters(model, results.precision.dtype)
    config.leave_record(model, None if quantized else tally.record())
    if quantized and results.encoding:
        packed = (name.removesuffix(".weight") for name in results.packed)
        model.config.quantization_config = published_config(model, results.encoding, packed)
    elif quantized:
        model.config.quantization_config = _settings(results, carried)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def _settings(results: Results, carried: CarriedTensors) -> Any:
    """The base's quantization config, with every layer that is now dense on its skip list."""
    settings = copy.copy(results.quantization.settings)
    packed = {name.rpartition(".")[0] for name in results.packed}
    modules = results.adapted.model.named_modules()
    layers = [n for n, m in modules if isinstance(m, nn.Linear | Conv1D) or is_supported(m)]
    dense, listed = [n for n in layers if n not in packed], settings.llm_int8_skip_modules
    dense, packed = dense + carried.layers(packed=False), packed.union(carried.layers(packed=True))
    settings.llm_int8_skip_modules = skips_for(dense, sorted(packed), listed)
    # With it, stock takes whatever a later load puts on the CPU for dense.
    settings.llm_int8_enable_fp32_cpu_offload = False
    return settings


def _notes(results: Results, quantized: bool, beside: Companions) -> Iterator[Finding]:
    base = results.base
    for finding in inspection.repair_findings(base.contents, ""):
        yield replace(finding, severity="repaired")
    vocabularies = [
        getattr(m.config.get_text_config(), "vocab_size", 0)
        for m in (base.model, results.adapted.model)
    ]
    if vocabularies[0] < vocabularies[1] and beside.tokenizer == beside.base:
        message = "The adapter has more tokens than BASE, but no tokenizer is saved beside it."
        fix = "Save the tokenizer of the training into DST."
        yield Finding("missing-file", "tokenizer.json", message, fix, "warning")
    if not quantized or results.encoding:
        return
    if any(results.outline[name].dim() == 3 for name in results.packed):
        yield needs_safeq_load("as bitsandbytes' fused stacks")
    elif any(form.kind in PUBLISHED for form in base.contents.formats.values()):
        yield needs_safeq_load("as bitsandbytes would", "int4 layers")


def _describe(contents: Contents, quantization: Quantization) -> str:
    if contents.formats:
        formats = {form._replace(layout="row").describe() for form in contents.formats.values()}
        rest = f", and {quantization.describe()}" if quantization.chosen else ""
        return f"as it is saved: {'; '.join(sorted(formats))}{rest}"
    if quantization.names:
        return quantization.describe()
    if contents.scaled:
        return "dequantized from FP8. If safeq.load quantized it for training, see --trained-on"
    return "dense as it is saved. If the adapter was trained on it quantized, see --trained-on"
