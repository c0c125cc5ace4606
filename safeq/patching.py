"""Swapping a model's layers for safeq's, and back."""

from torch import nn

from safeq import blocks, experts, swapping
from safeq.diagnosis.patch_report import PatchReport
from safeq.merging import in_place
from safeq.nn import QuantizedLinear
from safeq.options import Graphs, Matmul, Options
from safeq.repairs import repair
from safeq.repairs.watching import stop_watching, watch
from safeq.report import Report
from safeq.weights import plan_repairs, release, revalidate
from safeq.weights.snapshot import signals_deferred


def patch(
    model: nn.Module,
    *,
    dedup: bool = True,
    fuse: bool = True,
    graphs: Graphs = "auto",
    matmul: Matmul | None = None,
    memory: float | None = None,
) -> Report:
    """Validate every bitsandbytes layer of `model`, then move them all onto safeq's kernels.

    Works in place, before or after `get_peft_model`, and may be called again. On a
    `QuantStateError` nothing has changed. Print the report to see what runs where, and why.

    `dedup` computes each distinct token of a batch once, without padding or repeated prefixes.
    `fuse` computes the loss without the logits, and fuses the operations of a block. `graphs`
    replays blocks in training and decoding steps as CUDA graphs: "auto" where that pays and is
    safe, True wherever it can. `matmul` lets the frozen products of long inputs run in int8, going
    back ("int8-backward") or both ways ("int8"). With `memory`, a share of the device's such as
    0.9, checkpointed blocks keep the activations that fit in it. A model without quantized layers
    gets all of these but `matmul`.
    """
    _check_model(model, "patch")
    options = Options(dedup=dedup, fuse=fuse, graphs=graphs, matmul=matmul, memory=memory)
    plan, stacks = plan_repairs(model), experts.plan_adoption(model)
    if plan.formats or stacks.layers or stacks.findings:  # a dense model keeps peft's classes
        for module in model.modules():
            swapping.swap(module)
    _set_matmul(model, options.matmul)
    plan.apply()
    stacks.apply()
    for _, stack in experts.stacks(model):
        revalidate(stack)
    report = PatchReport(model, [*plan.findings, *stacks.findings, *repair(model)])
    blocks.install(model, options)
    watch(model, report.findings)
    return report


def unpatch(model: nn.Module) -> None:
    """Return `model` to stock peft and bitsandbytes, in place.

    Merged adapters are unmerged and stay active, so the outputs keep their effect. Where that
    is not possible, this raises and changes nothing.
    """
    _check_model(model, "unpatch")
    experts.check_release(model)
    merged = in_place.merged_layers(model)
    with signals_deferred():
        in_place.unmerge(model, merged)
        blocks.remove(model)
        stop_watching(model)
        _set_matmul(model, None)
        for module in model.modules():
            if isinstance(module, QuantizedLinear):
                release(module)
            swapping.restore(module)
            _restore_quantizer(module)
        for _, stack in experts.stacks(model):
            release(stack)
        experts.release(model)


def _restore_quantizer(module: nn.Module) -> None:
    """`safeq.load` leaves a subclass of transformers' quantizer, which a pickle would name."""
    quantizer = vars(module).get("hf_quantizer")
    if type(quantizer).__module__.startswith("safeq."):
        quantizer.__class__ = type(quantizer).__bases__[-1]


def _set_matmul(model: nn.Module, matmul: Matmul | None) -> None:
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            vars(module).pop("matmul", None)
            if matmul is not None:
                module.matmul = matmul


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"safeq.{function} takes a torch.nn.Module, not {type(model).__name__}. "
            "For a trainer or a pipeline, pass its `.model`."
        )
