"""Reading a model for what would ruin its training. Nothing here leaves the model changed."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from safeq.diagnosis.adapters import find_adapter_faults
from safeq.diagnosis.bypass import find_bypasses
from safeq.diagnosis.checkpointing import find_checkpointing_faults, find_lost_gradients
from safeq.diagnosis.erased import find_erased_merges
from safeq.diagnosis.layers import find_dense_weights, report_state
from safeq.diagnosis.loaded import find_load_faults
from safeq.diagnosis.rebuilding import find_rebuilding_faults
from safeq.diagnosis.trial import try_step
from safeq.diagnosis.unmatched import find_unmatched_skips, find_unmatched_targets
from safeq.report import Finding, Report


def check(model: nn.Module, batch: Any = None) -> Report:
    """Report every problem found in `model`, each with its place and its fix.

    With a `batch` (the model's keyword arguments, or a tuple of positional ones), also try a
    training step. Weights, gradients, modes and random state stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"check takes a torch.nn.Module, not {type(model).__name__}")
    report = report_state(model)
    report.findings += [*find_checkpointing_faults(model), *_data_parallel(model)]
    report.findings += find_structural_faults(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        fix = "Add an adapter with get_peft_model, or load one with is_trainable=True."
        report.findings.append(
            Finding("nothing-trainable", "", "No parameter requires a gradient.", fix)
        )
    if batch is not None:
        # The trial runs on one device, and without DDP's exchange of gradients.
        wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
        _add_new(report, try_step(model.module if isinstance(model, wrappers) else model, batch))
    return report


def find_structural_faults(model: nn.Module) -> list[Finding]:
    """The faults between layers or libraries, which `patch` reports too. It runs nothing."""
    return [
        *find_setup_faults(model),
        *find_unmatched_skips(model),
        *find_dense_weights(model),
        *find_erased_merges(model),
    ]


def find_setup_faults(model: nn.Module) -> list[Finding]:
    """Those that a program can bring in after it has loaded and patched the model."""
    return [
        *find_adapter_faults(model),
        *find_load_faults(model),
        *find_unmatched_targets(model),
        *find_rebuilding_faults(model),
        *find_bypasses(model),
        *find_lost_gradients(model),
    ]


def _add_new(report: Report, observed: list[Finding]) -> None:
    """What the step shows replaces a warning of the same kind and place, and repeats no error."""
    places = {(f.code, f.where) for f in observed}
    kept = [f for f in report.findings if f.severity == "error" or (f.code, f.where) not in places]
    known = {(f.code, detail) for f in kept for detail in (f.where, f.message)}
    new = [f for f in observed if not known & {(f.code, f.where), (f.code, f.message)}]
    report.findings = kept + new


def _data_parallel(model: nn.Module) -> Iterator[Finding]:
    fix = (
        "Read labels.device rather than model.device, show one GPU (CUDA_VISIBLE_DEVICES=0), or "
        "use DDP (accelerate launch)."
    )
    wrapped = [
        name for name, module in model.named_modules() if isinstance(module, nn.DataParallel)
    ]
    for name in wrapped:
        message = "DataParallel hides the model's attributes, such as `device` and `config`."
        yield Finding("data-parallel", name, message, fix)
    if not wrapped and _trainer_would_wrap(model):
        message = (
            f"{torch.cuda.device_count()} GPUs are visible to one process, so Trainer will wrap "
            "the model in DataParallel, which has no `device` attribute."
        )
        yield Finding("data-parallel", "", message, fix, "warning")


def _trainer_would_wrap(model: nn.Module) -> bool:
    if torch.cuda.device_count() < 2 or getattr(model, "is_loaded_in_8bit", False):
        return False
    launched = "LOCAL_RANK" in os.environ or torch.distributed.is_initialized()
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    return not launched and len(gpus) < 2
