"""Swapping a model's layers for safeq's, and back."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from safeq import backends, ops
from safeq import graphs as cuda_graphs
from safeq import merging as merging  # registers the swap-in for peft's tuner
from safeq.diagnosis.checkpointing import repair_checkpointing
from safeq.nn import LoraLinear, QuantizedLinear, adoption, lora
from safeq.nn.hooks import forward_replaced
from safeq.report import Finding, Report
from safeq.weights import Format, last_weight, plan_repairs, quantized_layers, release


def patch(model: nn.Module, *, graphs: bool = False) -> Report:
    """Validate every bitsandbytes layer of `model`, then move them all onto safeq's kernels.

    Works in place, before or after `get_peft_model`, and may be called again. On a
    `QuantStateError` nothing has changed. With `graphs`, checkpointed blocks and decoding steps are
    replayed as CUDA graphs. Print the report to see what runs where, and why.
    """
    _check_model(model, "patch")
    plan = plan_repairs(model)
    plan.apply()
    report = Report(findings=[*plan.findings, *repair_checkpointing(model)])
    if not plan.formats:
        message = "The model has no bitsandbytes layers, so safeq has nothing to run."
        fix = "Load it with quantization_config=BitsAndBytesConfig(...)."
        report.findings.append(Finding("not-quantized", "", message, fix, "warning"))
        warnings.warn(f"{message} {fix}", stacklevel=2)
        return report

    for module in model.modules():
        adoption.swap(module)
    formats = {layer: plan.formats[name] for name, layer in quantized_layers(model)}
    for name, outer, base in _layers(model):
        _describe(report, name, outer, base, formats[base])
    report.live.append(backends.set_aside)
    if graphs:
        report.live.append(cuda_graphs.install(model).describe)
    else:
        cuda_graphs.remove(model)
    return report


def unpatch(model: nn.Module) -> None:
    """Return `model` to stock peft and bitsandbytes, in place.

    Merged adapters are unmerged and stay active, so the outputs keep their effect. Where that
    is not possible, this raises and changes nothing.
    """
    _check_model(model, "unpatch")
    merged = [layer for layer in _layers(model) if getattr(layer[2], "merged_terms", ())]
    for name, outer, _ in merged:
        if not (isinstance(outer, LoraLinear) and outer.unmerging_keeps_outputs()):
            raise RuntimeError(
                f"Unpatching would change the outputs of {name or 'the layer'}: its merged "
                "adapters are not its active ones, and quantized weights cannot hold them. Call "
                "safeq.merge(model) for a dense model, or unmerge_adapter() first."
            )
    cuda_graphs.remove(model)
    for _, outer, _ in merged:
        outer.unmerge()
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            release(module)
            vars(module).pop("merged_terms", None)
        adoption.restore(module)


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"safeq.{function} takes a torch.nn.Module, not {type(model).__name__}. "
            "For a trainer or a pipeline, pass its `.model`."
        )


def _layers(model: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """(name, the adapter layer around it or itself, bitsandbytes layer) for each of the latter."""
    quantized = {layer for _, layer in quantized_layers(model)}
    for name, module in model.named_modules():
        base = lora.base_of(module)
        if base in quantized:
            quantized.remove(base)
            yield name, module, base


def _describe(report: Report, name: str, outer: nn.Module, base: Any, form: Format | str) -> None:
    if not isinstance(base, QuantizedLinear) or forward_replaced(base):
        message = "The layer has a class or a forward of its own, which safeq leaves in charge."
        fix = "Use bitsandbytes' own class, and call safeq.patch before replacing any forward."
        report.findings.append(Finding("not-patched", name, message, fix, "warning"))
        return
    weight = last_weight(base)
    if isinstance(form, str) or weight is None:
        kernels = str(form)
    else:
        routes = ops.routes(weight, getattr(base, "compute_dtype", None))
        kernels = f"{form.describe()} on {routes}"
    report.add_route(f"{_adapter_route(outer, base)}; {kernels}", name)


def _adapter_route(outer: nn.Module, base: nn.Module) -> str:
    if outer is base:
        return "no adapter"
    if not isinstance(outer, LoraLinear):
        return f"adapter through peft ({type(outer).__module__}.{type(outer).__name__})"
    terms = "its forward is replaced" if forward_replaced(outer) else outer.fused_terms()
    return f"adapter through peft ({terms})" if isinstance(terms, str) else "adapter fused"
