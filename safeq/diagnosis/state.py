"""Findings about a model's quantized layers."""

from torch import nn

from safeq import experts
from safeq.errors import QuantStateError
from safeq.report import Finding, Report
from safeq.weights import GuardedLayer
from safeq.weights.repairs import DENSE, survey
from safeq.weights.watch import edited_in_secret


def report_state(model: nn.Module) -> Report:
    """Validate every layer's values afresh."""
    report = Report()
    for name, layer, outcome in survey(model):
        if isinstance(outcome, QuantStateError):
            report.findings.append(Finding.from_error(outcome))
            continue
        patched = isinstance(layer, GuardedLayer)
        runner = "patched" if patched else "stock bitsandbytes"
        if isinstance(outcome, str):
            report.add_route(f"{outcome}, {runner}", name)
            if outcome == DENSE and not patched:
                message = (
                    "The weight is a shared or trainable float matrix, which stock cannot run."
                )
                fix = "Call safeq.patch(model), which keeps it dense and runs it."
                report.findings.append(Finding("dense-layer", name, message, fix))
            continue
        report.add_route(f"{outcome.weight.format.describe()}, {runner}", name)
        for message, code in outcome.repairs:
            if patched:
                fix = "None is needed: the layer repairs this on its next call."
                report.findings.append(Finding(code, name, message, fix, "warning"))
            else:
                # Stock runs the weights that it repacked itself, though with rounded scales.
                harmless = any(repair.code == "cpu-repacked" for repair in outcome.repairs)
                fix = "Call safeq.patch(model), which repairs it."
                report.findings.append(
                    Finding(code, name, message, fix, "warning" if harmless else "error")
                )
        if edited_in_secret(layer, outcome):
            message = "The scales have changed through .data since they were validated."
            fix = (
                "Load the weights again. If it was deliberate, call safeq.unpatch and safeq.patch."
            )
            report.findings.append(Finding("edited-in-place", name, message, fix))
    _report_parametrized_experts(model, report)
    if not report.routes and not report.findings:
        message = "The model has no bitsandbytes layers."
        fix = "Load it with a BitsAndBytesConfig."
        report.findings.append(Finding("not-quantized", "", message, fix, "warning"))
    return report


def _report_parametrized_experts(model: nn.Module, report: Report) -> None:
    """Those that bitsandbytes' `replace_parameter_4bit` has quantized."""
    try:
        adoption = experts.plan_adoption(model)
    except QuantStateError as error:
        report.findings.append(Finding.from_error(error))
        return
    report.findings += adoption.findings
    for name, module in model.named_modules():
        if module in adoption.layers:
            report.add_route("4-bit experts, stock bitsandbytes", name)
