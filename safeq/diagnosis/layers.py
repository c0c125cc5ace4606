"""Findings about a model's quantized layers, and about large weights that were left dense."""

import re
from collections import defaultdict
from collections.abc import Iterator

from torch import nn
from torch.nn.parameter import is_lazy
from transformers import PreTrainedModel

from safeq import experts
from safeq.configs import INT4, MXFP4, is_bitsandbytes, method_of, saved_quantization
from safeq.diagnosis.adapters import saved_name
from safeq.errors import QuantStateError
from safeq.private.transformers import kept_in_float32
from safeq.report import Finding, Report
from safeq.weights import (
    GuardedLayer,
    has_4bit_state,
    layers_and_stacks,
    quantized_layers,
)
from safeq.weights.bnb.repair import DENSE, scan
from safeq.weights.bnb.tracking import edited_in_secret

NOT_PATCHED = "not patched, so stock bitsandbytes runs them"
_LINEAR = (
    "bitsandbytes quantizes only plain nn.Linear layers that llm_int8_skip_modules does not name. "
    "Shorten that list, or allow for the memory."
)
_CONVOLUTIONS = "Allow for the memory: bitsandbytes does not quantize convolutions."
# The share of the model's bytes that is worth a warning. Most audio and image models have a stem
# of convolutions, which surprises nobody.
_LARGE = {_LINEAR: 0.1, _CONVOLUTIONS: 0.5}


def report_state(model: nn.Module) -> Report:
    """Validate every layer's values afresh."""
    report = Report()
    for name, layer, outcome in scan(model):
        if isinstance(outcome, QuantStateError):
            report.findings.append(Finding.from_error(outcome))
            continue
        patched = isinstance(layer, GuardedLayer)
        runner = "patched, so safeq runs them" if patched else NOT_PATCHED
        if isinstance(outcome, str):
            report.add_route(f"{runner}. Weight: {outcome}", name)
            if outcome == DENSE and not patched:
                message = "bitsandbytes cannot run this tied or trainable float weight."
                fix = "Call safeq.patch(model), which keeps it dense and runs it."
                report.findings.append(Finding("dense-layer", name, message, fix))
            continue
        report.add_route(f"{runner}. Weight: {outcome.weight.format.describe()}", name)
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
        report.findings += find_missing_quantization(model)
    return report


def find_missing_quantization(model: nn.Module) -> Iterator[Finding]:
    """16-bit LoRA is no fault, unless a config asks for less, or safeq has nothing to work on."""
    if any(layers_and_stacks(model)):
        return
    configs = _quantization_configs(model)
    if any(map(is_bitsandbytes, configs)):
        message = "The config asks for quantization, but the model has no bitsandbytes layers."
        fix = (
            "Pass quantization_config to from_pretrained, since from_config ignores it, and see "
            "that llm_int8_skip_modules does not name every layer."
        )
        yield Finding("not-quantized", "", message, fix, "warning")
    elif not configs:
        message = (
            "The model has no bitsandbytes layers and is not from transformers, so safeq has "
            "nothing to run."
        )
        fix = "Load it with quantization_config=BitsAndBytesConfig(...)."
        yield Finding("not-quantized", "", message, fix, "warning")


def _quantization_configs(model: nn.Module) -> list[object]:
    """One for each of transformers' models in it, which is empty if that is not quantized."""
    return [saved_quantization(m.config) for m in model.modules() if isinstance(m, PreTrainedModel)]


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
            report.add_route(f"{NOT_PATCHED}. Weight: 4-bit experts", name)


def find_dense_weights(model: nn.Module) -> Iterator[Finding]:
    """Experts always, and the other dense matrices if together they are large."""
    if not any(layers_and_stacks(model)):
        return
    total = sum(p.nbytes for p in model.parameters() if not is_lazy(p))
    groups: dict[str, dict[str, int]] = defaultdict(dict)  # by remedy
    for name, owner, parameter in _dense_matrices(model):
        groups[_remedy(name, owner)][name] = parameter.nbytes
    if any(method_of(settings) in (MXFP4, INT4) for settings in _quantization_configs(model)):
        groups.pop(_LINEAR, None)  # the publisher left them dense
    for fix, sizes in groups.items():
        size = sum(sizes.values())
        share = f"{_in_units(size)}, {size / total:.0%} of the model's bytes"
        if fix not in _LARGE:
            message = f"The experts are not quantized: {share}. bitsandbytes skips stacked weights."
            yield Finding("dense-experts", _pattern(sizes), message, fix, "warning")
        elif size >= _LARGE[fix] * total:
            message = f"Frozen weights beside the embeddings and head are not quantized: {share}."
            yield Finding("dense-weights", _pattern(sizes), message, fix, "warning")


def _dense_matrices(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    """Not those that are meant to be: embeddings, heads, adapters and offloaded blocks."""
    exempt: set[nn.Module] = {layer for _, layer in quantized_layers(model)}
    adapted, in_float32 = False, set[str]()  # transformers keeps some layers so for their range
    for module in model.modules():
        in_float32.update(kept_in_float32(module))
        if isinstance(module, nn.Embedding):
            exempt.add(module)
        if isinstance(module, experts.Experts):  # beside the stacks are only norms and biases
            exempt.update(module.modules())
        if hasattr(type(module), "get_output_embeddings"):
            exempt.update(_inside(module.get_output_embeddings()))  # type: ignore[operator]
        for role in getattr(type(module), "adapter_layer_names", ()):
            exempt.update(_inside(module._modules.get(role)))
            adapted = True
    seen = {id(p) for module in exempt for p in module.parameters(recurse=False)}
    for prefix, module in model.named_modules():
        if any(f".{part}." in f".{prefix}." for part in in_float32):
            continue
        for name, parameter in module.named_parameters(prefix, recurse=False):
            matrix = not is_lazy(parameter) and parameter.dim() >= 2 and not name.endswith("bias")
            floats = parameter.is_floating_point() and not has_4bit_state(parameter)
            trained = adapted and parameter.requires_grad  # before peft, nothing is frozen yet
            if matrix and floats and not (trained or parameter.is_meta or id(parameter) in seen):
                seen.add(id(parameter))
                yield name, module, parameter


def _inside(module: object) -> list[nn.Module]:
    return list(module.modules()) if isinstance(module, nn.Module) else []


def _remedy(name: str, owner: nn.Module) -> str:
    if experts.is_supported(owner):
        return "Load the model with safeq.load, and leave them off llm_int8_skip_modules."
    if "experts" in f"{name} {type(owner).__name__}".lower() and not isinstance(owner, nn.Linear):
        return "Allow for the memory: safeq quantizes only experts on transformers' own interface."
    convolution = isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    return _CONVOLUTIONS if convolution else _LINEAR


def _pattern(sizes: dict[str, int]) -> str:
    """The names with the most bytes, blocks' numbers replaced by a star."""
    totals: dict[str, int] = defaultdict(int)
    for name, size in sizes.items():
        totals[re.sub(r"\.\d+\.", ".*.", saved_name(name))] += size
    largest = sorted(totals, key=totals.__getitem__, reverse=True)
    return ", ".join(largest[:3]) + (", ..." if len(largest) > 3 else "")


def _in_units(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
