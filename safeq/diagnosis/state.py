"""Findings about a model's quantized layers."""

from collections.abc import Iterator

from torch import nn

from safeq.errors import QuantStateError
from safeq.report import Finding, Report
from safeq.weights import GuardedLayer, quantized_layers
from safeq.weights.repairs import survey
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
            message = "The bytes or scales have changed through .data since they were validated."
            fix = "Load the weights again, or call safeq.patch(model) if the edit was deliberate."
            report.findings.append(Finding("edited-in-place", name, message, fix))
    if not report.routes and not report.findings:
        message = "The model has no bitsandbytes layers."
        fix = "Load it with a BitsAndBytesConfig."
        report.findings.append(Finding("not-quantized", "", message, fix, "warning"))
    report.findings += _wrapped_as_plain(model)
    return report


def _wrapped_as_plain(model: nn.Module) -> Iterator[Finding]:
    for name, layer in quantized_layers(model):
        parent, _, role = name.rpartition(".")
        wrapper = type(model.get_submodule(parent))
        if (
            role == "base_layer"
            and wrapper.__module__.startswith("peft.")
            and wrapper.__name__ == "Linear"
        ):
            message = (
                f"peft wrapped this {type(layer).__name__} as an unquantized layer. Its adapter "
                "may be made in the packed bytes' dtype, and merging would add to those bytes."
            )
            fix = "Set model.is_loaded_in_4bit (or _8bit) to True before get_peft_model."
            yield Finding("wrapped-as-plain", parent, message, fix)
