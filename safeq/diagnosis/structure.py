"""The faults that lie between layers or libraries, which both `patch` and `check` report."""

from torch import nn

from safeq.diagnosis.adapters import find_adapter_faults
from safeq.diagnosis.bypass import find_bypasses
from safeq.diagnosis.checkpointing import find_lost_gradients
from safeq.diagnosis.dense import find_dense_weights
from safeq.diagnosis.erased import find_erased_merges
from safeq.diagnosis.loaded import find_load_faults
from safeq.diagnosis.rebuilding import find_rebuilding_faults
from safeq.diagnosis.unmatched import find_unmatched_skips, find_unmatched_targets
from safeq.private import MISSING
from safeq.report import Finding


def find_structural_faults(model: nn.Module) -> list[Finding]:
    """It runs nothing and changes nothing."""
    findings = [*find_setup_faults(model), *find_unmatched_skips(model)]
    findings += [*find_dense_weights(model), *find_erased_merges(model)]
    fix = "Upgrade safeq, or go back to an earlier release of that library."
    for name, cost in MISSING.items():
        message = f"The installed library no longer has this private name. {cost}"
        findings.append(Finding("missing-private-name", name, message, fix, "warning"))
    return findings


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
