"""Swapping a model's layers for safeq's, and back."""

import warnings

from torch import nn

from safeq import experts
from safeq import memory as budget
from safeq.diagnosis.bypass import decode_read_layers
from safeq.diagnosis.checkpointing import repair_checkpointing
from safeq.diagnosis.routes import PatchReport, layers_of
from safeq.diagnosis.skip_list import record_dense_layers
from safeq.installed_graphs import remove_graphs, remove_stand_ins
from safeq.nn import LoraLinear, QuantizedLinear, adoption
from safeq.nn.matmul import check_matmul, set_matmul
from safeq.ops import Matmul
from safeq.private import NO_PATCH, require
from safeq.report import Finding, Report
from safeq.weights import plan_repairs, release
from safeq.weights.watch import settle


def patch(
    model: nn.Module,
    *,
    graphs: bool = False,
    matmul: Matmul | None = None,
    memory: float | None = None,
) -> Report:
    """Validate every bitsandbytes layer of `model`, then move them all onto safeq's kernels.

    Works in place, before or after `get_peft_model`, and may be called again. On a
    `QuantStateError` nothing has changed. With `graphs`, blocks in training and decoding steps are
    replayed as CUDA graphs. `matmul` lets the frozen products of long inputs run in int8, going
    back ("int8-backward") or both ways ("int8"). With `memory`, a share of the device's such as
    0.9, checkpointed blocks keep the activations that fit in it. Print the report to see what runs
    where, and why.
    """
    _check_model(model, "patch")
    check_options(graphs=graphs, matmul=matmul, memory=memory)
    require(NO_PATCH)
    plan, stacks = plan_repairs(model), experts.plan_adoption(model)
    if not (plan.formats or stacks.layers or stacks.findings):
        message = "The model has no bitsandbytes layers, so safeq has nothing to run."
        fix = "Load it with quantization_config=BitsAndBytesConfig(...)."
        warnings.warn(f"{message} {fix}", stacklevel=2)
        finding = Finding("not-quantized", "", message, fix, "warning")
        return Report([*repair_checkpointing(model), finding])

    for module in model.modules():
        adoption.swap(module)
    set_matmul(model, matmul)
    plan.apply()
    stacks.apply()
    for _, stack in experts.stacks(model):
        settle(stack)
    repairs = [
        *plan.findings,
        *stacks.findings,
        *decode_read_layers(model),
        *repair_checkpointing(model),
    ]
    record_dense_layers(model)
    report = PatchReport(model, repairs)
    if graphs:
        from safeq.graphs import install  # most programs never need that package

        report.add_notes(install(model).describe)
    else:
        remove_graphs(model)
    if memory is not None:
        report.add_notes(budget.install(model, float(memory)).describe)
    else:
        budget.remove(model)
    # Few programs print the report, and these ruin a run or its memory without another sign.
    if urgent := [f for f in report.findings if f.severity == "error" or f.code == "dense-experts"]:
        warnings.warn(str(Report(urgent)), stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Return `model` to stock peft and bitsandbytes, in place.

    Merged adapters are unmerged and stay active, so the outputs keep their effect. Where that
    is not possible, this raises and changes nothing.
    """
    _check_model(model, "unpatch")
    experts.check_release(model)
    merged = [layer for layer in layers_of(model) if getattr(layer[2], "merged_terms", ())]
    for name, outer, _ in merged:
        if not (isinstance(outer, LoraLinear) and outer.unmerging_keeps_outputs()):
            raise RuntimeError(
                f"Unpatching would change the outputs of {name or 'the layer'}: its merged "
                "adapters are not its active ones, and quantized weights hold them only roughly. "
                "Call safeq.merge(model) for a dense model, or unmerge_adapter() first."
            )
    remove_stand_ins(model)
    for _, outer, _ in merged:
        outer.unmerge()
    set_matmul(model, None)
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            release(module)
            vars(module).pop("overwritten", None)
        adoption.restore(module)
    for _, stack in experts.stacks(model):
        release(stack)
    experts.release(model)


def check_options(*, graphs: object = False, matmul: object = None, memory: object = None) -> None:
    """Raise unless `patch` takes these values."""
    if not isinstance(graphs, bool):
        raise TypeError(f"graphs must be True or False, not {graphs!r}.")
    check_matmul(matmul)
    if memory is not None:
        budget.check_share(memory)


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"safeq.{function} takes a torch.nn.Module, not {type(model).__name__}. "
            "For a trainer or a pipeline, pass its `.model`."
        )
