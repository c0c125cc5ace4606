"""The faults that lie between layers or libraries, which both `patch` and `check` report."""

from torch import nn

from safeq.diagnosis.adapters import find_adapter_faults
from safeq.diagnosis.bypass import find_bypasses
from safeq.diagnosis.dense import find_dense_weights
from safeq.diagnosis.erased import find_erased_merges
from safeq.private import MISSING
from safeq.report import Finding


def find_structural_faults(model: nn.Module) -> list[Finding]:
    """It runs nothing and changes nothing."""
    findings = [*find_adapter_faults(model), *find_bypasses(model), *find_dense_weights(model)]
    findings += find_erased_merges(model)
    fix = "Upgrade safeq, or go back to an earlier release of that library."
    for name, cost in MISSING.items():
        message = f"The installed library no longer has this private name. {cost}"
        findings.append(Finding("missing-private-name", name, message, fix, "warning"))
    return findings
